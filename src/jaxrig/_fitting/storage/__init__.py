"""Saves and pickles a fit together with its model and data.

`saved_fits` writes and reads a fit's file. `stored_model` holds the model and data in memory and in
a pickle. Both use `signatures` to check that a model is still the one that was fitted.
"""
