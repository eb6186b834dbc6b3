"""Draws the charts from the tables in docs/, so that each figure has one source."""
