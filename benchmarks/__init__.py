"""The speed and memory targets, each measured beside its peer."""
