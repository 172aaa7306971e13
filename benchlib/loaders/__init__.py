"""One module per backend, behind one base class and one table."""
