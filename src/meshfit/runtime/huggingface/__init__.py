"""Weights to and from Hugging Face's files."""
