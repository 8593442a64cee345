"""Plays a trace through a plan, request by request."""
