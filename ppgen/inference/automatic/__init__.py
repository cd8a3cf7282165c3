"""The automatic guide, and the inference stages that fit it."""
