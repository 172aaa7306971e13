"""From an image file's bytes to its pixels, and the kinds of file that decoders misread."""
