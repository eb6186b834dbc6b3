"""The weight-only methods. Each has a row in `table.py`."""
