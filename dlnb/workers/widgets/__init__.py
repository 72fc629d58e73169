"""The launch form and the cluster's panel."""
