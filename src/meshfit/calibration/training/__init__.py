"""Training runs, held against the cost model."""
