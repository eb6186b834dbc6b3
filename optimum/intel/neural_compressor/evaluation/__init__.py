"""Measuring a model: its error against float, and its speed."""
