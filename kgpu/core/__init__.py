"""Pytrees, arrays, precision and input checks: what every other layer builds on."""
