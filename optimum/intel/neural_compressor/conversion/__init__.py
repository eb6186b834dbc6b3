"""Walks a model: what to quantize, calibration, and block-by-block replay."""
