"""What the samples are: class folders, named datasets, the demo set, and decoding."""
