"""The datasets that can be asked for by name."""
