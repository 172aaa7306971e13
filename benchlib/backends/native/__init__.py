"""The `native` backend."""
