"""Keeps a run within its `memory`, as the system counts it."""
