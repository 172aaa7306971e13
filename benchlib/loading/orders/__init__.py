"""Which stored samples make each of a rank's batches."""
