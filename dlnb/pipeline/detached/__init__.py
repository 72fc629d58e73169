"""Runs `fit` as a job on a cluster. Worker 0 has the trainer and the data, and any kernel can follow the run."""
