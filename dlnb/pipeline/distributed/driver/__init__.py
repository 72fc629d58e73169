"""The part of the distributed engine that runs in the kernel, or on worker 0 of a detached job."""
