"""The extension, in a module of its own so that both the app factory and the workflow can import it."""

from flask_idem import Idempotency

from . import accounts

idem = Idempotency()
idem.scope(accounts.caller)
