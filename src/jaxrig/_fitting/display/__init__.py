"""A fit as text, as tables of other libraries, and as a figure."""
