"""Datasets to calibrate and score on: text, images and sound."""
