"""Holds the cost model against measured runs, and fits its profile to them."""
