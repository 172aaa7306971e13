"""How fast is it? Cases, their processes, and the clock."""
