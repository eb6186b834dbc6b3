"""LoRA and the other methods of peft on a quantized model."""
