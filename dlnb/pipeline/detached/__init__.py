"""A run as a job on a cluster: worker 0 has the trainer and the data, and any kernel can follow it."""
