"""The one way in: `load_model` finds out what a folder or a Hub name holds, and then loads it."""
