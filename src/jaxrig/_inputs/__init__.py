"""The one door for users' arrays: masks, labels, units, types and lazy reading."""
