"""One module an engine, each with a `load`. They run in the engine's own venv, and import only what it has."""
