"""How the encoders and the engine share this machine, wherever the operator has not said."""
