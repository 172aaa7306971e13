"""Makes batches of images with their masks or objects, for any backend that runs them in workers."""
