"""Ready-made generative models, each a Pyro program trained by the shared driver."""
