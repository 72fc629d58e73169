"""Puts dlnb and the user's requirements on a worker."""
