"""One file for each axis of parallelism."""
