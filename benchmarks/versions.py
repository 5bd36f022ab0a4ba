"""What the figures were measured with."""

from __future__ import annotations

import os
import platform
import re
import subprocess
from collections.abc import Iterator
from importlib.metadata import version

from tests.support.programs import find

from .tables import Table

LIBRARIES = ("Flask", "redis", "pymemcache", "SQLAlchemy", "psycopg", "PyMySQL", "gunicorn")
PEERS = ("idemkit", "aws-lambda-powertools", "exactly-once", "pyidempotent", "once-kernel", "kasper-idempotent", "dbos")
SERVERS = {"Redis": "redis-server", "memcached": "memcached", "PostgreSQL": "postgres", "MariaDB": "mariadbd"}


def versions(seconds: float) -> Iterator[Table]:
    machine = f"{os.cpu_count()} {_processor()} cores, {platform.system()}, Python {platform.python_version()}"
    rows = [
        ["machine", machine],
        ["libraries", ", ".join(f"{name} {version(name)}" for name in LIBRARIES)],
        ["peers", ", ".join(f"{name} {version(name)}" for name in PEERS)],
        ["servers", ", ".join(f"{name} {_version_of(program)}" for name, program in SERVERS.items())],
    ]
    yield Table("versions", ["measured with", ""], rows)


def _processor() -> str:
    models = re.findall(r"Model name:\s*(.+)", subprocess.getoutput("LC_ALL=C lscpu"))
    return models[0] if models else platform.machine()


def _version_of(program: str) -> str:
    return re.findall(r"\d+\.\d+", subprocess.check_output([find(program), "--version"], text=True))[0]
