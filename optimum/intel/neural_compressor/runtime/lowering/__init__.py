"""From a graph to the program that csrc/runtime runs."""
