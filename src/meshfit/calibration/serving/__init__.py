"""Serving runs, held against the cost model."""
