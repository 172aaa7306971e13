"""Sources in object storage, or behind any other URL that fsspec opens."""
