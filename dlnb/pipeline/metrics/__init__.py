"""What validation measures, and which validation was the best."""
