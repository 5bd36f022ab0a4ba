"""For the tests of apps that use Flask-Idem, and of stores."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .client import KeyedClient
from .crashes import crash, every_crash
from .faults import race, store_down

if TYPE_CHECKING:
    from .contract import StoreContract

__all__ = ["KeyedClient", "StoreContract", "crash", "every_crash", "race", "store_down"]


def __getattr__(name: str) -> Any:
    # Only the contract needs pytest.
    if name != "StoreContract":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .contract import StoreContract

    return StoreContract
