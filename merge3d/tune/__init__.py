"""Training a merger on a user's own frames, with the uncompressed model as the teacher."""
