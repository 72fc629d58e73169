"""The engine that runs stages in processes, on this machine or on a cluster."""
