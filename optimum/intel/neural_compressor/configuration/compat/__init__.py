"""The spellings of other products, translated into ours. Each file is named for its product."""
