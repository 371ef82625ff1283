"""Presents a fit as text, as the tables of other libraries, and as a figure.

`summary` writes the printed report and the messages, `exports` converts to pandas and xarray, and
`plots` draws with matplotlib, taking its axis labels from `captions`.
"""
