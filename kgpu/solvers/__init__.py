"""The dual problem of an SVM, and the solvers for it."""
