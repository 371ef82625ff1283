"""Fits, bootstraps and chains, all on the parallel layer."""
