"""What single frameworks need. Each adapter is loaded only when its framework is."""
