"""The compiled part of the `native` backend: from stored bytes to a finished batch, without the GIL."""
