"""Brings results from the workers to this machine."""
