"""From the user's files to memory-mapped samples."""
