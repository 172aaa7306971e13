"""`diagnose` and `recommend`."""
