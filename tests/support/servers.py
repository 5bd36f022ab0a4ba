"""Real servers on free loopback ports, each in a temporary folder. Needs no pytest.

    with RedisServer("--appendonly", "yes") as server:
        print(server.url)

``python -m tests.support.servers install [NAME ...]`` installs the programs.
"""

from __future__ import annotations

import argparse
import atexit
import os
import pwd
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from .processes import children, free_port, is_running, wait_until
from .programs import CONDA_PACKAGES, PACKAGES, SERVERS, MissingProgram, find, in_ci, install

__all__ = ["MariaDBServer", "MemcachedServer", "MissingProgram", "PostgresServer", "RedisServer", "Server"]

S = TypeVar("S", bound="Server")


class Server:
    """``args`` go on the server's command line. Its port and data outlive ``stop()``, until ``close()``."""

    url_template: str
    stop_signal = signal.SIGTERM
    #: The server refuses to run as root.
    unprivileged = False

    def __init__(self, *args: str) -> None:
        self.args = list(args)
        self.port = free_port()
        self.url = self.url_template.format(port=self.port)
        self.folder = Path(tempfile.mkdtemp(prefix="idem-"))
        self._process: subprocess.Popen[bytes] | None = None
        self._frozen: list[int] = []
        self._prepared = False
        self._owner = os.getpid()
        self._account: dict[str, Any] = {}
        if self.unprivileged and os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            self._account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        atexit.register(self.close)

    def __enter__(self: S) -> S:
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def start(self: S) -> S:
        if self._process is None:
            if not self._prepared and (command := self._preparation()) and self._spawn(command).wait():
                raise RuntimeError(f"{command[0]} failed:\n{self.log}")
            self._prepared = True
            self._process = self._spawn([*self._command(), *self.args])
            wait_until(self._is_ready, f"{type(self).__name__} to start", seconds=300)
        return self

    def stop(self, *, kill: bool = False) -> None:
        """Shut down cleanly or, with ``kill``, as in a crash."""
        if self._process is None:
            return
        self.thaw()
        family = self._family() if kill and self._process.poll() is None else []
        _send(family, signal.SIGKILL)
        self._process.send_signal(self.stop_signal)
        try:
            self._process.wait(30)
        except subprocess.TimeoutExpired:
            return self.stop(kill=True)
        wait_until(lambda: not any(map(is_running, family)), "the server's children to end")
        self._process = None

    def restart(self, *, kill: bool = False) -> None:
        self.stop(kill=kill)
        self.start()

    def freeze(self) -> None:
        """Connections stay open and new ones are accepted, but nothing answers."""
        assert self._process is not None
        # The parent first, so that it starts no child that we miss.
        for pids in (lambda: self._family()[:1], self._family):
            self._frozen = pids()
            _send(self._frozen, signal.SIGSTOP)
            wait_until(lambda: not any(map(is_running, self._frozen)), "the server to freeze")

    def thaw(self) -> None:
        _send(self._frozen[::-1], signal.SIGCONT)
        self._frozen = []

    def close(self) -> None:
        if os.getpid() == self._owner:  # A forked child inherits the exit handler.
            self._discard()
            shutil.rmtree(self.folder, ignore_errors=True)
            atexit.unregister(self.close)

    def _discard(self) -> None:
        self.stop(kill=True)

    def _family(self) -> list[int]:
        assert self._process is not None
        return [self._process.pid, *children(self._process.pid)]

    def _spawn(self, command: list[str]) -> subprocess.Popen[bytes]:
        with (self.folder / "log").open("ab") as log:
            return subprocess.Popen(
                command, cwd=self.folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **self._account
            )

    def _is_ready(self) -> bool:
        assert self._process is not None
        if self._process.poll() is not None:
            raise RuntimeError(f"{type(self).__name__} ended while starting:\n{self.log}")
        try:
            return self._answers()
        except ImportError:
            raise
        except Exception:
            return False

    def _ask(self, line: bytes) -> bytes:
        with socket.create_connection(("127.0.0.1", self.port), timeout=30) as connection:
            connection.sendall(line + b"\r\n")
            return connection.recv(4096)

    def _preparation(self) -> list[str]:
        return []

    def _command(self) -> list[str]:
        raise NotImplementedError

    def _answers(self) -> bool:
        raise NotImplementedError


class RedisServer(Server):
    url_template = "redis://127.0.0.1:{port}/0"
    program = "redis-server"

    def flush(self) -> None:
        assert self._ask(b"FLUSHALL") == b"+OK\r\n"

    def _command(self) -> list[str]:
        # Sentinel needs a file that it can rewrite.
        (self.folder / "redis.conf").touch()
        return [find(self.program), "redis.conf", "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]

    def _answers(self) -> bool:
        return self._ask(b"PING").startswith((b"+PONG", b"-NOAUTH"))


class ValkeyServer(RedisServer):
    program = "valkey-server"


class MemcachedServer(Server):
    url_template = "memcached://127.0.0.1:{port}"
    unprivileged = True

    def flush(self) -> None:
        assert self._ask(b"flush_all") == b"OK\r\n"

    def _command(self) -> list[str]:
        return [find("memcached"), "-l", "127.0.0.1", "-p", str(self.port), "-U", "0", "-t", "2"]

    def _answers(self) -> bool:
        return self._ask(b"version").startswith(b"VERSION")


class MongoServer(Server):
    """A replica set of one. The URL does not look for other members, so a proxy can stand before it."""

    url_template = "mongodb://127.0.0.1:{port}/test?directConnection=true"

    def client(self, **options: Any) -> Any:
        import pymongo

        return pymongo.MongoClient(self.url, **options)

    def _command(self) -> list[str]:
        address = ["--bind_ip", "127.0.0.1", "--port", str(self.port), "--nounixsocket"]
        storage = ["--dbpath", ".", "--wiredTigerCacheSizeGB", "0.25", "--oplogSize", "200"]
        return [find("mongod"), *address, *storage, "--replSet", "idem", "--setParameter", "enableTestCommands=1"]

    def _answers(self) -> bool:
        with self.client(serverSelectionTimeoutMS=1000) as client:
            hello = client.admin.command("hello")
            if "setName" not in hello:
                client.admin.command("replSetInitiate")
            return hello["isWritablePrimary"]


class SQLServer(Server):
    """``url`` is an SQLAlchemy URL of a database that is always there."""

    unprivileged = True

    def create_database(self) -> str:
        """The URL of a new, empty database."""
        name = f"idem_{uuid.uuid4().hex}"
        self.execute(f"CREATE DATABASE {name}")
        return f"{self.url.rpartition('/')[0]}/{name}"

    @contextmanager
    def database(self) -> Iterator[str]:
        """The same, dropped afterwards with the connections that were left open."""
        url = self.create_database()
        try:
            yield url
        finally:
            self.thaw()
            if self._process is not None:
                self._drop(url.rpartition("/")[2])

    def execute(self, statement: str) -> list[Any]:
        with closing(self._connect()) as connection, connection.cursor() as cursor:
            cursor.execute(statement)
            return list(cursor.fetchall()) if cursor.description else []

    def _answers(self) -> bool:
        return bool(self.execute("SELECT 1"))

    def _connect(self) -> Any:
        raise NotImplementedError

    def _drop(self, name: str) -> None:
        raise NotImplementedError


class PostgresServer(SQLServer):
    """Commits skip the flush to disk. Pass ``"-c", "fsync=on"`` to measure them."""

    url_template = "postgresql+psycopg://postgres@127.0.0.1:{port}/postgres"
    stop_signal = signal.SIGINT  # SIGTERM would wait for the clients to leave.

    def _preparation(self) -> list[str]:
        return [find("initdb"), "-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]

    def _command(self) -> list[str]:
        address = ["-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        return [find("postgres"), "-D", "data", *address, "-c", "fsync=off", "-c", "max_connections=300"]

    def _connect(self) -> Any:
        import psycopg

        return psycopg.connect(self.url.replace("+psycopg", ""), autocommit=True, connect_timeout=30)

    def _drop(self, name: str) -> None:
        self.execute(f"DROP DATABASE {name} WITH (FORCE)")

    def _discard(self) -> None:
        self.stop()  # A killed one leaves its shared memory behind.


class MariaDBServer(SQLServer):
    """Commits skip the flush to disk. Pass ``"--innodb-flush-log-at-trx-commit=1"`` to measure them."""

    url_template = "mysql+pymysql://root@127.0.0.1:{port}/test"

    def _settings(self) -> list[str]:
        return [
            "--no-defaults",
            f"--datadir={self.folder / 'data'}",
            f"--tmpdir={self.folder}",
            "--innodb-log-file-size=32M",
            "--innodb-flush-log-at-trx-commit=2",
        ]

    def _preparation(self) -> list[str]:
        return [find("mariadb-install-db"), *self._settings(), "--auth-root-authentication-method=normal"]

    def _command(self) -> list[str]:
        return [find("mariadbd"), *self._settings(), *self._address(), "--skip-name-resolve"]

    def _address(self) -> list[str]:
        socket = f"--socket={self.folder / 'socket'}"
        return ["--bind-address=127.0.0.1", f"--port={self.port}", socket, "--max-connections=300"]

    def _connect(self) -> Any:
        import pymysql

        address = {"host": "127.0.0.1", "port": self.port, "user": "root", "ssl_disabled": True}
        return pymysql.connect(**address, autocommit=True, read_timeout=60)

    def _drop(self, name: str) -> None:
        import pymysql

        for (connection_id,) in self.execute(f"SELECT id FROM information_schema.processlist WHERE db = '{name}'"):
            with suppress(pymysql.OperationalError):  # It ended meanwhile.
                self.execute(f"KILL {connection_id}")
        self.execute(f"DROP DATABASE {name}")


class MySQLServer(MariaDBServer):
    unprivileged = False  # The program lies in the checkout, which another account may not be able to read.

    def _settings(self) -> list[str]:
        shared = [setting for setting in super()._settings() if "log-file-size" not in setting]
        return [*shared, *(["--user=root"] if os.geteuid() == 0 else []), "--skip-log-bin", "--loose-mysqlx=OFF"]

    def _preparation(self) -> list[str]:
        script = self.folder / "init.sql"
        script.write_text("CREATE DATABASE test;\n")
        return [find("mysqld"), *self._settings(), "--initialize-insecure", f"--init-file={script}"]

    def _command(self) -> list[str]:
        return [find("mysqld"), *self._settings(), *self._address()]


if os.environ.get("IDEM_TEST_MYSQL"):  # `make test-servers` runs MariaDB's transaction tests on MySQL too.
    MariaDBServer = MySQLServer


def _send(pids: list[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.support.servers", description="Install missing programs.")
    parser.add_argument("command", choices=["install"])
    known = [*PACKAGES, *CONDA_PACKAGES]
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(known)}; by default what `make test` needs")
    names = parser.parse_args().names or list(SERVERS)
    if unknown := set(names) - set(known):
        parser.error(f"unknown: {', '.join(sorted(unknown))}. Choose from {', '.join(known)}.")
    if not install(names) and in_ci():
        sys.exit(1)


if __name__ == "__main__":
    main()
