"""Choosing hyperparameters: cross-validation, sweeps and tuning by gradient, for every learner."""
