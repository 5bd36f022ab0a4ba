"""The errors that the core raises. ``flask_idem/errors.py`` has those that know HTTP."""

from __future__ import annotations


class OwnError(Exception):
    """An error of Flask-Idem's own. It says nothing of what a step did, so it is never saved as a step's failure."""


class ConfigurationError(OwnError, ValueError):
    """The app is set up in a way that can't be protected. The message names the cause and the fix."""


class StepError(OwnError, RuntimeError):
    """A step was called where it can't be protected."""


class ResultError(OwnError, TypeError):
    """The result of a step or of a function that runs once, or a workflow's argument, can't be stored."""
