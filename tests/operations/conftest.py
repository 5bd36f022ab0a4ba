from tests.functions.conftest import clock, market

__all__ = ["clock", "market"]
