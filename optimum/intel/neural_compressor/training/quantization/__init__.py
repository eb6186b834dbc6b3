"""Quantization-aware training: layers compute with rounded values, and gradients reach the float ones."""
