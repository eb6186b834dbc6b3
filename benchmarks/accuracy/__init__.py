"""Error against size, for our methods and the peers'."""
