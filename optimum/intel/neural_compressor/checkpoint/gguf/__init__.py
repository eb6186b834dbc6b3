"""Writing GGUF, the format of llama.cpp. It needs the `gguf` extra."""
