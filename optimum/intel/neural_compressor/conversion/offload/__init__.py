"""Working with less memory than the model takes."""
