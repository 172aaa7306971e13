"""The `ffcv` backend."""
