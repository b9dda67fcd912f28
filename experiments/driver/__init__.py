"""From a command to finished runs. Nothing here decides a run's numbers."""
