"""Queued work, which outlives the kernel."""
