"""Runs a distributed run's ranks."""
