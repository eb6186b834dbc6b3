"""Draws the README's charts from the tables in docs/, so that each figure has one source."""
