"""Markov chains for NumPyro models, run through `map`."""
