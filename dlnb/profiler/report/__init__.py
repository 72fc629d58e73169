"""Describes a recording in words and tables, for the view and for plain text."""
