"""Learners, and the models that they fit."""
