"""Int8 weights and activations, for any module: calibration, each layer's rounding, and accuracy-aware tuning."""
