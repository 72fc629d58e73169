"""The code that runs on a worker."""
