"""2D encoders."""
