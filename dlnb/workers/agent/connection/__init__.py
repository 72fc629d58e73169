"""Answers the requests of a notebook's connection."""
