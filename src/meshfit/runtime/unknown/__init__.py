"""Reads a family that meshfit does not know, from the modules that transformers builds."""
