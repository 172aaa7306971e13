"""What a split, a class and a label are, for every format alike. A format only gives a `Listing`."""
