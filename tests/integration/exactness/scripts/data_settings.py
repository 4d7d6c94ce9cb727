"""A module of settings, which changing_data.py changes."""

MUTED = []
