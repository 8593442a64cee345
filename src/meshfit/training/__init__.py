"""A training job, its plan, the plan's memory and time, and the search."""
