"""The back ends that multiply by a packed weight, and the table that picks one."""
