"""The folders of other quantizers."""
