"""From a float model to a quantized one. `pipeline.py` is the way in."""
