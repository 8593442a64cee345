"""One file for each axis of parallelism, and the groups of ranks that they work on."""
