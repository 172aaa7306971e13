"""Loads shards from start to end, without an index."""
