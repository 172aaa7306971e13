"""Decodes just the part of a JPEG that a crop needs: baseline files by itself, others with libjpeg-turbo."""
