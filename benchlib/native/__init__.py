"""The compiled kernels that decode and transform images, and the Python that drives them."""
