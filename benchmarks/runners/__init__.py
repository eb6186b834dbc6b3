"""One module an engine. Each runs in that engine's venv, and imports only what it has."""
