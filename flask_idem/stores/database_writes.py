"""What a run does to the app's own databases, as the core sees it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

from .base import Store, Write


class Commit:
    """A commit that the app is about to make. This base class is one that no write can be added to."""

    #: Its transaction shuts out all other writers of its database, as on SQLite.
    is_only_writer = False

    def add(self, store: Store, prefix: bytes, write: Write) -> bool:
        """Replace a value of ``store`` as part of this commit. False unless it sees one that begins with ``prefix``."""
        return False


class DatabaseWrites:
    """What one run does to the app's own databases. This base class, for apps without SQLAlchemy, sees nothing."""

    #: False for the base class, so that a request can skip its empty methods.
    is_watched = False
    #: How many of the run's writes are committed, or will be with its claim.
    commits = 0
    #: True until the view returns.
    in_view = True

    def join(self, store: Store, on_obstacle: Callable[[str], None]) -> None:
        """Have the claim in ``store`` commit with the run's writes. If it can't, ``on_obstacle`` gets the reason."""
        raise NotImplementedError

    def store_for(self, store: Store) -> Store:
        """The store for the claim's calls: the joined transaction if there is one, or else ``store``."""
        return store

    def begin(self) -> None:
        """The key is won. What was committed until now does not count among the run's writes."""

    def guard_commits(self, guard: Callable[[Commit], bool]) -> None:
        """Call ``guard`` before each commit of the run's writes, until it returns True. If it raises, none is made."""

    def leave(self) -> None:
        """The view has returned. What handlers and hooks write from now on does not count among the run's writes."""

    def meet_obstacle(self, problem: str) -> None:
        """The run does something that no transaction could take back. :meth:`commit` then comes before its end."""

    def mark_for_rollback(self) -> bool:
        """Have the run's writes rolled back, if they can be. Returns whether they will be."""
        return False

    def commit(self) -> None:
        """Commit the joined transaction, with the claim's writes in it."""

    def roll_back(self) -> None:
        """Winning the key failed half-way, so end the transaction now."""

    def transaction(self, store: Store) -> AbstractContextManager[tuple[Callable[[], None], Callable[..., bool]]]:
        """A transaction for one step, which is rolled back unless it is committed.

        It gives two functions. One flushes the step's writes. The other commits them, along with the
        writes that it is given, each as the arguments of :meth:`Store.replace`.
        """
        raise NotImplementedError

    def close(self) -> None:
        """The run is over."""
