"""Compression while training, on real models."""
