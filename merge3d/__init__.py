"""Multi-view frames to merged visual tokens. Start with `merge3d.encoder.Encoder`.

This file imports nothing, so that the client can use `options` and `media.files` without PyTorch.
"""
