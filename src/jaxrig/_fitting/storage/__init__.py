"""How a fit passes through a file or a pickle with its model and data."""
