"""Weights on a GPU: one copy of the codes, and several kernels that read it."""
