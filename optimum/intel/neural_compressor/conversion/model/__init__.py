"""The float model: its weights, what its code does with them, and changes to it that can be undone."""
