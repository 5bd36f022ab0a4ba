"""Clients that send each order several times at once, retry until it is settled, and then ask again."""

from __future__ import annotations

import asyncio
import itertools
import json
import random
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from .app import LEASE, WISHES
from .checker import is_passing
from .evidence import Answer, Order, payments_due, sale_of

# They share key strings.
CALLERS = ("ada", "bob", "cy", "di")
#: These go to the route that has a scope function. It returns the API key, so theirs is never rotated.
SCOPED = ("cy", "di")

_OPEN_ORDERS = 96
_CONNECTIONS = 24
# Counted in tries, which a busy machine can't use up. With their pauses, they take ten leases or more.
_TRIES = 70


class Basket(NamedTuple):
    """What stays the same in all of an order's requests."""

    order: Order
    #: With steps, it has one that may run only once.
    mail: bool
    rotated: bool


class Clients:
    def __init__(self, ports: list[int], seed: int, *, of_sales: bool = False) -> None:
        self.answers: list[Answer] = []
        #: An order got no final answer in time, which ends the run.
        self.gave_up = False
        self._ports = ports
        self._seed = seed
        self._of_sales = of_sales
        self._numbers = itertools.count()
        self._baskets: dict[Order, Basket] = {}

    async def run(self, is_enough: Callable[[], bool]) -> None:
        self._connections = asyncio.Semaphore(_CONNECTIONS)

        async def keep_ordering() -> None:
            while not (is_enough() or self.gave_up):
                await self._place(next(self._numbers))

        await asyncio.gather(*(keep_ordering() for _ in range(_OPEN_ORDERS)))
        if self._of_sales:
            return
        # A key is unknown only for a while where its owner was cut off for a whole lease, and lived.
        last = {answer.order: answer for answer in self.answers if not answer.altered}
        unknown = [self._baskets[order] for order, answer in last.items() if answer.reason == "outcome_unknown"]
        await asyncio.gather(*(self._deliver(basket, random.Random(f"{self._seed} {basket}")) for basket in unknown))

    async def _place(self, number: int) -> None:
        order = Order(CALLERS[number % len(CALLERS)], f"order-{number // len(CALLERS)}")
        dice = random.Random(f"{self._seed} {number}")
        rotated = order.caller not in SCOPED and dice.random() < 0.3
        basket = self._baskets[order] = Basket(order, mail=dice.random() < 0.5, rotated=rotated)
        if self._of_sales:
            await self._buy(basket._replace(rotated=False), dice)
            return
        answers = await asyncio.gather(*(self._deliver(basket, dice) for _ in range(dice.choice((1, 1, 2, 3)))))
        # Another request under another API key would be another customer's.
        if answers[0].status == 201 and not basket.rotated and dice.random() < 0.05:
            await self._deliver(basket, dice, altered=True)
        await self._deliver(basket, dice)

    async def _buy(self, basket: Basket, dice: random.Random) -> None:
        """One request at a time: any that arrived after "payment failed" would rightly start the sale again."""
        if sale_of(basket.order).client_retries:
            if (await self._deliver(basket, dice)).receipt:
                await self._deliver(basket, dice)
            return
        async with self._connections:
            await self._ask(dice.choice(self._ports), basket, f"{basket.order.caller}-old", dice)

    async def _deliver(self, basket: Basket, dice: random.Random, *, altered: bool = False) -> Answer:
        api_key = f"{basket.order.caller}-{dice.choice(('old', 'new')) if basket.rotated else 'old'}"
        for number in range(_TRIES):
            port, other_port = dice.sample(self._ports, 2)
            async with self._connections:
                answer = await self._ask(port, basket, api_key, dice, altered=altered)
                if answer.receipt and not answer.replayed:
                    await self._ask(other_port, basket, api_key, dice, prompt=True)
            if self.gave_up or not is_passing(answer):
                return answer
            await asyncio.sleep(min(0.02 * 2**number, 1))
        self.gave_up = True
        return answer

    async def _ask(self, port: int, basket: Basket, api_key: str, dice: random.Random, **kind: bool) -> Answer:
        order = basket.order
        amount, payees = 6 if kind.get("altered") else 5, [(due.recipient, due.cents) for due in payments_due(order)]
        body = json.dumps({"amount": amount, "for": order.caller, "mail": basket.mail, "payees": payees})
        pause = LEASE + 1 if dice.random() < 0.0003 else dice.choice((0, 0.001, 0.01))
        [wish] = dice.choices(list(WISHES), list(WISHES.values()))
        path = "/scoped" if order.caller in SCOPED else "/orders"
        message = (
            f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\nX-API-Key: {api_key}\r\n"
            f"Idempotency-Key: {order.key}\r\nChaos-Pause: {pause}\r\nChaos-Wish: {wish}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
        )
        # A request whose client has hung up may arrive after that client's retry.
        must_wait = self._of_sales and sale_of(order).client_retries
        answer = Answer(order, 0, 0, rotated=basket.rotated, **kind)
        with suppress(OSError, EOFError, asyncio.TimeoutError):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            try:
                writer.write(message.encode())
                if dice.random() > 0.01 or must_wait:  # Otherwise it hangs up.
                    answer = await asyncio.wait_for(_read(reader, answer, api_key), 30)
            finally:
                writer.close()
        self.answers.append(answer._replace(time=time.time()))
        return answer


async def _read(reader: asyncio.StreamReader, answer: Answer, api_key: str) -> Answer:
    """Up to the body's last byte, and not until the worker hangs up, which would give it time to finish."""
    status_line, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").split("\r\n")
    headers = {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
    body = await reader.readexactly(int(headers.get("Content-Length", 0)))
    content = json.loads(body) if headers.get("Content-Type", "").endswith("json") else {}
    receipt = content.get("receipt", "")
    if receipt and (headers.get("Location"), content["by"]) != (f"/orders/{receipt}", api_key):
        receipt += " with another response's headers, or for another API key"
    return answer._replace(
        status=int(status_line.split()[1]),
        reason=content.get("reason", ""),
        receipt=receipt,
        owner=headers.get("Chaos-Claim", ""),
        replayed="Idempotent-Replayed" in headers,
    )
