"""Which sample comes next. Pure NumPy."""
