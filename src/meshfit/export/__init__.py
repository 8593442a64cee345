"""A plan as another engine's launch files."""
