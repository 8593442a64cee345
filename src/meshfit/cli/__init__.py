"""Flags in, one library call, rendering out.

Commands import the library inside their functions, so that `--help` answers at once.
"""
