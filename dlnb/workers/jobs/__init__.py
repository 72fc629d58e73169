"""Jobs: queued work that outlives the kernel."""
