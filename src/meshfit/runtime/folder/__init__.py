"""A run's output folder, and what is kept in it."""
