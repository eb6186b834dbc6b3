"""What the user asks for, and the old spellings of it."""
