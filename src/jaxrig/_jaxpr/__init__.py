"""Reading and rewriting jaxprs, for every layer above."""
