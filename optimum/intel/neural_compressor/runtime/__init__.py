"""A whole forward pass in native code, behind the ordinary `forward` and `generate`."""
