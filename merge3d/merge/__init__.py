"""A scene's signals to K tokens."""
