"""Linear algebra on a whole Gram matrix, or on a basis: what GDA, kernel PCA and kernel ridge share."""
