"""Distillation: on logits, or on the outputs of layers."""
