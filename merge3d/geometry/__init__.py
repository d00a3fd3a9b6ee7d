"""3D encoders."""
