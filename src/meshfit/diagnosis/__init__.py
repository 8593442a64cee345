"""Finds what holds a run up, from what its ranks recorded or from a profiler's trace."""
