"""The directed acyclic graph of a Pyro program, its layout and its plot."""
