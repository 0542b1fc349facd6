"""The kernel matrix of the training rows, as an operator."""
