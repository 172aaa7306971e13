"""Decodes image files to pixels, and finds the files that decoders would misread."""
