"""Measurements of this package beside other CPU engines. Start at `compare.py`."""
