"""Runs one queued job."""
