"""Holds one model of each family against its target for speed."""
