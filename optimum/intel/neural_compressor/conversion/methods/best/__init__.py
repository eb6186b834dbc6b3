"""The method `best`."""
