"""What the samples are. A format lists them, and `meaning` decides their splits, labels and classes."""
