"""Turns, media and options to a prompt. Nothing here knows HTTP."""
