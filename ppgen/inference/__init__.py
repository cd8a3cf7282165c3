"""Inference on a bound model: ELBO training, the automatic guide, MCMC and assessment."""
