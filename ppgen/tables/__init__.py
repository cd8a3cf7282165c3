"""Conversion between tables and tensors."""
