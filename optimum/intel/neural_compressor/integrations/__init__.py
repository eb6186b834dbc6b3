"""How a quantized model fits into Transformers, peft and torch."""
