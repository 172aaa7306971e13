"""Results, their store, tables and plots. Never imports torch."""
