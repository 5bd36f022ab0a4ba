"""Guessing who is calling. An app with a scope function needs none of this."""
