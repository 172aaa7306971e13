"""What is done to an image on its way into a batch."""
