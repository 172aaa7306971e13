"""Continuous targets: the hash split, the dataset, histogram sampling and the loader."""
