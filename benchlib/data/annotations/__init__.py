"""Masks, objects and captions: how each format keeps them, and how a sample's are read."""
