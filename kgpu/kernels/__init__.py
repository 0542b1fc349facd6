"""Kernels: each is a small class around its formula."""
