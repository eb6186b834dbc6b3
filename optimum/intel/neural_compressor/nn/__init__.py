"""Packed weights inside a model."""
