"""Finds the fastest plans that fit."""
