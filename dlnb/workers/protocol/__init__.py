"""Code that runs both in the notebook and on a worker."""
