"""Fitted Pyro programs: posterior draws, predictions, ArviZ export and serialization."""
