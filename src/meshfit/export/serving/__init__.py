"""A serving plan as the processes that serve it, and those as a script."""
