"""Making batches in a DataLoader's worker processes."""
