"""``flask idem``: what is covered, whether the store is sound, and what it holds."""

from . import records, resume, routes, store  # noqa: F401  Importing them adds their commands to the group.
from .group import idem_command as idem_command
