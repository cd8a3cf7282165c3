"""Assessment of a fitted guide against the posterior."""
