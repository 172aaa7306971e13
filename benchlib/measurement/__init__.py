"""Cases, the runner, the clock and verification. (`benchlib.measure` is taken by the function.)"""
