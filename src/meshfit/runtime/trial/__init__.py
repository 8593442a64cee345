"""Finds what the runtime can do with a model, by trying each way on a shrunken copy of it."""
