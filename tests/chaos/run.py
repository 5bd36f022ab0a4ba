"""One run: a store, three kinds of gunicorn worker in front of it, clients, faults, and the check."""

from __future__ import annotations

import asyncio
import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from tests.support.gunicorn import Gunicorn
from tests.support.proxy import Proxy
from tests.support.servers import MariaDBServer, MemcachedServer, PostgresServer, RedisServer

from . import sales
from .app import has_database
from .checker import Findings, check, check_sales
from .clients import Clients
from .evidence import Effect, Journal, Moment, Order, Payment
from .faults import Faults, file_outages, server_outages
from .resumers import Resumers, wait_for_resumers

SERVERS = {
    "redis": RedisServer,
    "memcached": lambda: MemcachedServer("-M", "-m", "512"),
    "postgresql": PostgresServer,
    "mariadb": MariaDBServer,
}
WORKERS = {
    "sync": ("--preload",),
    "gthread": ("--preload", "--threads", "4"),
    # Not preloaded: gevent must patch before the database drivers are imported.
    "gevent": ("--worker-connections", "8"),
}
MAX_SECONDS = 1800

# No unique key: nothing but Flask-Idem stands in the way of a second row.
_ORDERS = "CREATE TABLE orders (receipt VARCHAR(32) PRIMARY KEY, caller TEXT, order_key TEXT, step TEXT)"


@dataclass(frozen=True)
class Plan:
    mode: str
    store: str
    requests: int
    kills: int
    outages: int
    seed: int = 1
    #: With steps, all of an order's payments go under one key: a mistake that the checker must find.
    #: A careless sale makes four others.
    careless: bool = False


@dataclass
class Result:
    plan: Plan
    findings: Findings
    #: By the refusal's reason, or else the status. "0" is a broken connection.
    answers: Counter[str]
    faults: Counter[str]
    effects: int
    #: Rows that a view committed in its session, and that went with its transaction.
    undone: int
    #: The runs of the view that a kill cut short.
    killed_runs: int
    seconds: float
    #: The workflows at which a resumer made an attempt, and the resumers that were killed.
    resumed: int = 0
    killed_resumers: int = 0

    @property
    def problems(self) -> list[str]:
        plan, problems = self.plan, []
        if self.answers.total() < plan.requests or self.faults.total() < plan.kills + plan.outages:
            problems.append("the run ended early")
        if plan.mode == "off":
            return problems if self.findings.doubles else [*problems, "no doubles, though protection was off"]
        violations = self.findings.violations
        if self.findings.not_replayed and not plan.outages:
            violations["not_replayed"] = self.findings.not_replayed
        return problems + [f"{name}: {len(found)}, as {found[:3]}" for name, found in violations.items()]


def run(plan: Plan, folder: Path) -> Result:
    """The workers' journals, gunicorn's logs and the clients' answers are left in ``folder``."""
    journal, in_database = Journal(folder), has_database(plan.mode, plan.store)
    has_workflows = plan.mode == "workflows"
    with ExitStack() as stack:
        if plan.store == "sqlite":
            url, outages = f"sqlite:///{folder / 'keys.sqlite3'}", file_outages(folder / "keys.sqlite3")
        else:
            server = stack.enter_context(SERVERS[plan.store]())
            proxy = stack.enter_context(Proxy(server.port))
            url = proxy.reroute(server.url) if plan.outages else server.url
            outages = server_outages(server, proxy, has_timeouts=not in_database)
        if in_database:
            database = sa.create_engine(server.url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")
            with database.connect() as connection:
                connection.exec_driver_sql(_ORDERS)

        module = "sales" if has_workflows else "app"
        app = f"tests.chaos.{module}:create_app({plan.mode!r}, {url!r}, {str(folder)!r}, {plan.careless})"
        env = {"SSL_CERT_FILE": os.devnull}  # PyMySQL loads every trusted certificate for each connection.
        fleet = {kind: Gunicorn(app, "-k", kind, "-w2", "-t300", *more, env=env) for kind, more in WORKERS.items()}
        resumers = Resumers(app, env, folder / "resumers.log")

        def victims() -> list[int]:
            dead = {kill.pid for kill in faults.kills[-10:]}
            if has_workflows and len(faults.kills) % 4 == 3:  # Every fourth kill waits until both resumers are at work.
                pair = [pid for pid in resumers.pids if journal.has(pid) and pid not in dead]
                return pair if len(pair) == 2 else []
            # One that is starting has no work. Its fellow is spared, or all clients would wait at their port.
            pairs = [
                [pid for pid in each.worker_pids if journal.has(pid) and pid not in dead] for each in fleet.values()
            ]
            return [pid for pair in pairs if len(pair) == 2 for pid in pair]

        with ExitStack() as serving:
            if has_workflows:
                serving.enter_context(resumers)
            ports = [serving.enter_context(gunicorn).port for gunicorn in fleet.values()]
            clients = Clients(ports, plan.seed, of_sales=has_workflows)
            faults = Faults(outages, victims, journal, plan.seed)
            seconds = _storm(plan, clients, faults)
            if has_workflows:
                for gunicorn in fleet.values():  # A client that hung up may have left a request on its way.
                    gunicorn.process.terminate()
                for gunicorn in fleet.values():
                    gunicorn.process.wait(60)
                direct_url = url if plan.store == "sqlite" else server.url
                not_done = wait_for_resumers(sales.create_app(plan.mode, direct_url, folder, plan.careless))

        entries = journal.read()
        rows = []
        if in_database:
            with database.connect() as connection:
                rows = connection.exec_driver_sql("SELECT caller, order_key, step, receipt FROM orders").all()

    for kind, gunicorn in fleet.items():
        (folder / f"{kind}.log").write_text(gunicorn.log)
    (folder / "events.log").write_text("\n".join(map(repr, [*faults.kills, *clients.answers])))
    honoured = _honoured(entries["payment"])
    payments = list(honoured.values()) if plan.mode == "steps" else None
    made = [*rows, *entries["effect"], *set(map(tuple, entries["provider"]))]
    made += [(*paid.order, f"pay {paid.recipient} {paid.cents}", key) for key, paid in honoured.items()]
    effects = [Effect(Order(caller, key), receipt, step) for caller, key, step, receipt in made]
    failures = {Order(*order) for order in entries["failure"]}
    if has_workflows:
        attempts = [(Order(caller, key), number) for caller, key, number, _ in entries["attempt"]]
        findings = check_sales(clients.answers, effects, attempts)
        findings.unfinished += not_done
    else:
        findings = check(clients.answers, effects, _exposures(plan.mode, entries), faults.kills, failures, payments)
    answers = Counter(answer.reason or str(answer.status) for answer in clients.answers)
    undone, killed_runs = len(entries["commit"]) - len(rows), len(entries["begin"]) - len(entries["end"])
    result = Result(plan, findings, answers, faults.counts, len(effects), undone, killed_runs, seconds)
    resumer_pids = {process.pid for process in resumers.processes}
    result.resumed = len({(caller, key) for caller, key, _, pid in entries["attempt"] if pid in resumer_pids})
    result.killed_resumers = sum(kill.pid in resumer_pids for kill in faults.kills)
    return result


def _honoured(calls: list[list]) -> dict[str, Payment]:
    """The provider pays for the first call with each key, and takes the others for retries, whatever they ask."""
    honoured: dict[str, Payment] = {}
    for _, key, caller, order_key, recipient, cents in sorted(calls):
        honoured.setdefault(key, Payment(Order(caller, order_key), recipient, cents))
    return honoured


def _exposures(mode: str, entries: dict[str, list[list]]) -> dict[str | Order, Moment]:
    """A kill excuses no unknown key in a transaction, and with steps only one that was at its at-most-once step."""
    if mode != "steps":
        return {owner: Moment(pid, at) for owner, pid, at in entries["claim"]}
    safe = {Order(*order) for order in entries["safe"]}
    latest = {Order(*entry[:2]): Moment(*entry[2:]) for entry in sorted(entries["exposed"], key=lambda each: each[3])}
    return {order: moment for order, moment in latest.items() if order not in safe}


def _storm(plan: Plan, clients: Clients, faults: Faults) -> float:
    def progress() -> float:
        return len(clients.answers) / plan.requests

    start = time.monotonic()
    with ThreadPoolExecutor(1) as pool:
        injecting = pool.submit(faults.run, plan.kills, plan.outages, progress)

        def is_enough() -> bool:
            return (injecting.done() and progress() >= 1) or time.monotonic() > start + MAX_SECONDS

        try:
            asyncio.run(clients.run(is_enough))
        finally:
            faults.stop.set()
        injecting.result()
    return time.monotonic() - start
