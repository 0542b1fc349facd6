"""The kernel matrix as an operator: the only code that evaluates a kernel on training data."""
