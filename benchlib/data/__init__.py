"""What the samples are: class folders, the demo set, decoding and recipes."""
