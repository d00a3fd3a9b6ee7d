"""Finding a capture's frames by text."""
