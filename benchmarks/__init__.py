"""Benchmarks of benchlib itself, behind the figures in docs/. Run one with `python -m`."""
