"""From a block's own code to a graph of operations on one row."""
