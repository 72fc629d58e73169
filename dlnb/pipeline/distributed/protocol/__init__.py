"""Code that both the driver and the ranks use."""
