"""Things in a scene: found by a text, joined across views, and measured."""
