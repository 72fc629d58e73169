"""The part of the distributed engine that runs in each process."""
