"""Pruning while training, and cutting what was pruned out of the final model."""
