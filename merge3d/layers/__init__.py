"""What the encoders share."""
