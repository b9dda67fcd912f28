"""Each experiment's tables, figures and verdicts, made from results/ alone.

A section is a module with its experiment's name, and has:
    TITLE, CHOICES                  its heading, and our choices where the papers are silent
    section(results) -> Section     draws, and judges the claims
One for an experiment that no paper has sets HAS_CLAIMS = False.
"""
