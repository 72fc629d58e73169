"""Makes a cluster, or finds one that exists."""
