"""One module or folder per backend. None imports another."""
