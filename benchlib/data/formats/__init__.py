"""One module or folder for each file format, `convert`, and the cache of converted copies."""
