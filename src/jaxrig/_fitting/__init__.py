"""Fits, what follows from them, and bootstraps, all on the parallel layer."""
