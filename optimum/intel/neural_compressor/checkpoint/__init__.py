"""Reading and writing folders. docs/format.md describes what is in one."""
