"""Keeps a view up to date while the work runs."""
