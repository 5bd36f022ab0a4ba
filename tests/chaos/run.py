"""One run: a store, three kinds of gunicorn worker in front of it, clients, faults, and the check."""

from __future__ import annotations

import asyncio
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import sqlalchemy as sa

from tests.support.gunicorn import Gunicorn
from tests.support.proxy import Proxy
from tests.support.servers import MariaDBServer, MemcachedServer, MongoServer, PostgresServer, RedisServer

from . import sales
from .app import has_database
from .checker import Findings, check, check_sales, mispatched
from .clients import Clients
from .deploys import Deploys
from .evidence import Effect, Journal, Moment, Order, Payment
from .faults import Faults, file_outages, server_outages
from .releases import BAD, FIRST
from .resumers import Resumers, wait_for_resumers

SERVERS = {
    "redis": RedisServer,
    "memcached": lambda: MemcachedServer("-M", "-m", "512"),
    "postgresql": PostgresServer,
    "mariadb": MariaDBServer,
}
#: Only `make test-servers` installs these, so they are in no run by default.
OTHER_SERVERS = {"mongodb": MongoServer}
WORKERS = {
    "sync": (),
    "gthread": ("--threads", "4"),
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
    #: The releases that follow the first, while sales are open.
    deploys: tuple[str, ...] = ()
    #: After a rollback, one resumer keeps the bad code. No other code fits the sales that took its step.
    drains: bool = True

    @property
    def strands_sales(self) -> bool:
        """It is a control, in which some sales are left with no code that fits them."""
        return BAD in self.deploys and (self.deploys[-1] == BAD or not self.drains)

    @property
    def is_control(self) -> bool:
        return self.careless or self.strands_sales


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
    deploys: int = 0
    #: The sales that were charged without the patched step and carried on by code that has it, those that the bad code
    #: did not fit, and those that took its step and then met the code of the rollback.
    kept_old_way: int = 0
    misfits: int = 0
    misfits_after_rollback: int = 0

    @property
    def problems(self) -> list[str]:
        plan, problems = self.plan, []
        has_all_faults = self.faults.total() >= plan.kills + plan.outages and self.deploys == len(plan.deploys)
        if self.answers.total() < plan.requests or not has_all_faults:
            problems.append("the run ended early")
        if plan.deploys and not (self.kept_old_way and self.misfits):
            problems.append("the deploys met no open sale")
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
            server = stack.enter_context((SERVERS | OTHER_SERVERS)[plan.store]())
            proxy = stack.enter_context(Proxy(server.port))
            url = proxy.reroute(server.url) if plan.outages else server.url
            outages = server_outages(server, proxy, has_timeouts=not in_database)
        if in_database:
            database = sa.create_engine(server.url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")
            with database.connect() as connection:
                connection.exec_driver_sql(_ORDERS)

        factory = "sales:create_hurried_app" if has_workflows else "app:create_app"
        arguments = f"{plan.mode!r}, {url!r}, {str(folder)!r}, {plan.careless}"
        app = f"tests.chaos.{factory}({arguments})"
        env = {"SSL_CERT_FILE": os.devnull}  # PyMySQL loads every trusted certificate for each connection.
        fleet = {kind: Gunicorn(app, *_options_of(kind, plan), env=env) for kind in WORKERS}
        resumers = Resumers(app, env, folder / "resumers.log")
        drainer = Resumers(f"tests.chaos.{factory}({arguments}, {BAD!r})", env, folder / "drainer.log", count=1)
        deploys = Deploys(plan.deploys, folder, journal)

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
            drain = partial(serving.enter_context, drainer) if plan.drains else lambda: None
            seconds = _storm(plan, clients, faults, partial(deploys.run, fleet.values(), resumers, drain))
            if has_workflows:
                for gunicorn in fleet.values():  # A client that hung up may have left a request on its way.
                    gunicorn.process.terminate()
                for gunicorn in fleet.values():
                    gunicorn.process.wait(60)
                direct_url = url if plan.store == "sqlite" else server.url
                onlooker = sales.create_app(plan.mode, direct_url, folder, plan.careless)
                not_done = wait_for_resumers(onlooker, stuck_is_final=plan.is_control)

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
        attempts = [(Order(caller, key), number) for caller, key, number, *_ in entries["attempt"]]
        findings = check_sales(clients.answers, effects, attempts)
        findings.unfinished += not_done
        findings.mispatched = mispatched(effects, _releases(entries["attempt"]), _releases(entries["charging"]))
    else:
        findings = check(clients.answers, effects, _exposures(plan.mode, entries), faults.kills, failures, payments)
    answers = Counter(answer.reason or str(answer.status) for answer in clients.answers)
    undone, killed_runs = len(entries["commit"]) - len(rows), len(entries["begin"]) - len(entries["end"])
    result = Result(plan, findings, answers, faults.counts, len(effects), undone, killed_runs, seconds)
    resumer_pids = {process.pid for process in [*resumers.processes, *drainer.processes]}
    result.resumed = len({(caller, key) for caller, key, _, pid, _ in entries["attempt"] if pid in resumer_pids})
    result.killed_resumers = sum(kill.pid in resumer_pids for kill in faults.kills)
    result.deploys = deploys.count
    _count_crossings(result, entries)
    return result


def _options_of(kind: str, plan: Plan) -> list[str]:
    # gevent must patch before the database drivers are imported, and SIGHUP does not load a preloaded app again.
    preload = [] if kind == "gevent" or plan.deploys else ["--preload"]
    return ["-k", kind, "-w2", "-t300", *WORKERS[kind], *preload]


def _releases(entries: list[list]) -> list[tuple[Order, str]]:
    return [(Order(caller, key), release) for caller, key, *_, release in entries]


def _count_crossings(result: Result, entries: dict[str, list[list]]) -> None:
    went_past = {order for order, release in _releases(entries["charging"]) if release == FIRST}
    result.kept_old_way = len(
        went_past & {order for order, release in _releases(entries["attempt"]) if release != FIRST}
    )
    if BAD in result.plan.deploys:
        bad = result.plan.deploys.index(BAD) + 1
        result.misfits = len({(caller, key) for caller, key, number in entries["misfit"] if number == bad})
        reserved = {(caller, key) for caller, key, step, _ in entries["provider"] if step == "reserve"}
        later = {(caller, key) for caller, key, number in entries["misfit"] if number > bad}
        result.misfits_after_rollback = len(reserved & later)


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


def _storm(
    plan: Plan, clients: Clients, faults: Faults, deploy: Callable[[Callable[[], float], threading.Event], None]
) -> float:
    def progress() -> float:
        return len(clients.answers) / plan.requests

    start = time.monotonic()
    with ThreadPoolExecutor(2) as pool:
        injecting = pool.submit(faults.run, plan.kills, plan.outages, progress)
        deploying = pool.submit(deploy, progress, faults.stop)

        def is_enough() -> bool:
            is_over = injecting.done() and deploying.done() and progress() >= 1
            if is_over and plan.strands_sales:  # Their clients would retry for another minute.
                clients.gave_up = True
            return is_over or time.monotonic() > start + MAX_SECONDS

        try:
            asyncio.run(clients.run(is_enough))
        finally:
            faults.stop.set()
        injecting.result()
        deploying.result()
    return time.monotonic() - start
