"""Finds where a NaN in a result was born, and explains it.

`flattening` turns the traced function into plain steps, loops and branches. `replay` walks back
from a bad element of the result, asking `reach` which element fed it. `diagnosis` reads the trail.
"""
