"""Pyro's SVI on the engine."""
