"""What sampling.ipynb needs beside the public API."""
