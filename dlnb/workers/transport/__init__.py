"""Reaches a worker, and moves requests and files."""
