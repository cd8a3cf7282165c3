"""Statistics, reports, exports and plots. They take tensors and do not depend on a fit."""
