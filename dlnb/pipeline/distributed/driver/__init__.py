"""The part of the distributed engine that runs in the kernel."""
