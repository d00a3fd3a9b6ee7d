"""Captures: depth, cameras, their folder formats, keyframes and world coordinates."""
