"""Runs as tools record them: replays, benchmarks' results, training logs and output folders."""
