"""What an experiment is written with."""
