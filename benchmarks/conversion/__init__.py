"""Turns a float checkpoint into each engine's files."""
