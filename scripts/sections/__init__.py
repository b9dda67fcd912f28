"""Each experiment's tables, figures and verdicts, made from results/ alone.

A section is a module with its experiment's name, and has:
    TITLE, CHOICES                  its heading, and our choices where the papers are silent
    QUESTION (optional)             what the experiment asks, with which the section opens
    section(results) -> Section     draws, judges the claims, and words the finding
One for an experiment of our own sets HAS_CLAIMS = False, and is reported apart from the papers'.
"""
