"""Sends a trace to a real server, and records what became of each request."""
