"""Stored results, tables and plots. Never imports torch."""
