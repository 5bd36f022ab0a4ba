"""Guessing the caller, for an app without a scope function. Only start-up imports this folder."""
