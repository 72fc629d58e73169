"""What the driver and the ranks share."""
