"""Stochastic optimization: the driver, its trainer, schedules, stopping rules and checkpoints."""
