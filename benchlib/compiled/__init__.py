"""Runs a user's own transforms and Datasets with compiled steps, and gives what their code would."""
