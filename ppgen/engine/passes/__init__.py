"""Transformations of a recorded FX graph."""
