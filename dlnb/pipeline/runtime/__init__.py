"""Runs one batch through the stages."""
