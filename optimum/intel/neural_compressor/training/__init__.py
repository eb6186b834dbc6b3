"""Compression while training: `INCTrainer`, and one part for each technique."""
