"""Running text through a model, block by block or forward and back."""
