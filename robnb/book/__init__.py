"""The machinery of the book: the only code that knows about Jupyter."""
