"""`benchlib.watch`: how long a real training run waits for its data, and why."""
