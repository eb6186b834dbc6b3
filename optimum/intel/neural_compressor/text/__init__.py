"""Text to calibrate and score on."""
