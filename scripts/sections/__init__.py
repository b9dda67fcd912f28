"""Each experiment's tables, figures and verdicts, made from results/ alone."""
