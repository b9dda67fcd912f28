"""Fetching and reading the data sets."""
