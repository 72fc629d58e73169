"""Another process imports modules afresh. This package finds what the kernel has changed in them, and sends that."""
