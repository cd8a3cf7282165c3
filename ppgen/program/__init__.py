"""Running Pyro programs: binding, effect handlers, input checks, batching and vectorized draws."""
