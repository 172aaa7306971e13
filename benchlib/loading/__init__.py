"""`load`, and what all backends share: epochs, ranks, and the way to the GPU."""
