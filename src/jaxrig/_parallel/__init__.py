"""Evaluating one function on many items, over the devices."""
