"""Validates the arguments of a fitting call into a `FitSpec`."""
