"""From the traced function of one item to the compiled function of a batch."""
