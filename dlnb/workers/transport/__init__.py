"""Connects to workers, and carries requests and files."""
