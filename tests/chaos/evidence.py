"""What a run leaves for the checker. None of it comes from Flask-Idem's own signals or logs."""

from __future__ import annotations

import enum
import json
import os
import random
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple


class Order(NamedTuple):
    caller: str
    key: str


class Effect(NamedTuple):
    """One side effect. The view that made it has ``receipt`` in its answer."""

    order: Order
    receipt: str
    step: str = "order"


class Payment(NamedTuple):
    order: Order
    recipient: str
    cents: int


def payments_due(order: Order) -> list[Payment]:
    """Two or three, each of its own amount. A recipient may come up twice."""
    dice = random.Random(repr(order))
    amounts = dice.sample(range(1, 10_000), dice.choice((2, 3)))
    return [Payment(order, dice.choice(("eve", "fay", "gus", "hal")), cents) for cents in amounts]


class Trouble(enum.Enum):
    """What goes wrong in a sale."""

    NONE = enum.auto()
    #: The workflow raises before it charges, and the view answers "payment failed".
    DECLINED = enum.auto()
    PAYOUT_FOR_A_WHILE = enum.auto()
    PAYOUT_FOR_GOOD = enum.auto()
    # These steps raise after their effect.
    CREATE = enum.auto()
    CHARGE = enum.auto()
    MAIL = enum.auto()
    RECORD = enum.auto()


class Sale(NamedTuple):
    trouble: Trouble
    client_retries: bool


def sale_of(order: Order) -> Sale:
    dice = random.Random(f"sale {order}")
    return Sale(dice.choice([*Trouble, *[Trouble.NONE] * 4]), dice.random() < 0.5)


def waits_for_a_deploy(order: Order) -> bool:
    """In a run with deploys, this sale stays open until the next one. A client that retried would give up first."""
    return not sale_of(order).client_retries and random.Random(f"deploy {order}").random() < 0.2


class Answer(NamedTuple):
    order: Order
    time: float
    #: 0 where the connection broke.
    status: int
    reason: str = ""
    receipt: str = ""
    #: The owner of the claim that stood in the way.
    owner: str = ""
    #: The request reused the key with another body.
    altered: bool = False
    #: The order's requests come under an old and a new API key.
    rotated: bool = False
    replayed: bool = False
    #: It was sent to another worker the moment that the order's first response had arrived.
    prompt: bool = False


class Moment(NamedTuple):
    pid: int
    time: float


class Journal:
    """A file for each worker. A line is one unbuffered write, which a SIGKILL can't take back."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[int, int] = {}

    def write(self, kind: str, *fields: object) -> None:
        if (pid := os.getpid()) not in self._files:
            self._files[pid] = os.open(self._folder / f"{pid}.journal", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(self._files[pid], f"{json.dumps([kind, *fields])}\n".encode())

    def has(self, pid: int) -> bool:
        return (self._folder / f"{pid}.journal").exists()

    def is_in_a_view(self, pid: int) -> bool:
        with (self._folder / f"{pid}.journal").open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 2000))
            tail = file.read()
        return tail.rfind(b'["begin"]') > tail.rfind(b'["end"]')

    def read(self) -> dict[str, list[list]]:
        entries = defaultdict(list)
        for path in self._folder.glob("*.journal"):
            # A kill can cut a write that spans two pages, so what follows the last newline is no entry.
            for line in path.read_text().split("\n")[:-1]:
                kind, *fields = json.loads(line)
                entries[kind].append(fields)
        return entries
