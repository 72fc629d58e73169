"""An engine carries out a plan, one step at a time."""
