"""Finds the programs that tests and benchmarks run, and installs them through a package manager."""

from __future__ import annotations

import glob
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple


class MissingProgram(RuntimeError):
    pass


class Package(NamedTuple):
    programs: tuple[str, ...]
    apt: str
    dnf: str
    brew: str


PACKAGES = {
    "redis": Package(("redis-server",), "redis-server", "redis", "redis"),
    "memcached": Package(("memcached",), "memcached", "memcached", "memcached"),
    "postgresql": Package(("postgres", "initdb"), "postgresql", "postgresql-server", "postgresql@17"),
    "mariadb": Package(("mariadbd", "mariadb-install-db"), "mariadb-server", "mariadb-server", "mariadb"),
    "chromium": Package(
        ("chromium", "chromedriver"), "chromium chromium-driver", "chromium chromedriver", "chromium chromedriver"
    ),
    "nginx": Package(("nginx",), "nginx", "nginx", "nginx"),
    "pgbouncer": Package(("pgbouncer",), "pgbouncer", "pgbouncer", "pgbouncer"),
    "wrk": Package(("wrk",), "wrk", "wrk", "wrk"),
}
SERVERS = ("redis", "memcached", "postgresql", "mariadb", "nginx")

#: Debian lacks these, so they come from conda-forge. Each is a program and its package.
CONDA_PACKAGES = {
    "valkey": ("valkey-server", "valkey-server"),
    "mysql": ("mysqld", "mysql-server"),
    "mongodb": ("mongod", "mongodb"),
}
CONDA_FOLDER = Path(__file__).parents[2] / ".tools"

_ALIASES = {"chromium": ("chromium-browser",), "redis-server": ("valkey-server",)}


def which(program: str) -> str | None:
    folders = [
        *sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True),
        *os.get_exec_path(),
        "/usr/sbin",
        "/usr/libexec",
        *glob.glob("/opt/homebrew/opt/postgresql*/bin"),
        *glob.glob("/usr/local/opt/postgresql*/bin"),
    ]
    found = (shutil.which(name, path=os.pathsep.join(folders)) for name in (program, *_ALIASES.get(program, ())))
    return next(filter(None, found), None)


def find(program: str) -> str:
    if program in dict(CONDA_PACKAGES.values()):
        if (own := CONDA_FOLDER / "bin" / program).exists():  # The system's mysqld may be MariaDB.
            return str(own)
        raise MissingProgram(f"{program} is not installed. Put micromamba on PATH, and run: make test-servers")
    if path := which(program):
        return path
    names = [name for name, package in PACKAGES.items() if program in package.programs]
    advice = f" Run: python -m tests.support.servers install {names[0]}" if names else ""
    raise MissingProgram(f"{program} is not installed.{advice}")


def in_ci() -> bool:
    return os.environ.get("CI", "").lower() in ("true", "1")


def install(names: list[str]) -> bool:
    """Install what is missing, and say whether everything that the system offers is there now."""
    for name in filter(CONDA_PACKAGES.__contains__, names):
        try:
            _install_from_conda_forge(name)
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"{name} could not be installed, which takes micromamba: {error}", file=sys.stderr)
    if missing := _missing(names):
        _try_to_install(missing)
    for name in (missing := _missing(names)):
        package = PACKAGES[name]
        print(
            f"{name} is missing, so what needs it {'fails' if in_ci() else 'is skipped'}. Install it with one of:\n"
            f"  sudo apt-get install {package.apt}\n  sudo dnf install {package.dnf}\n  brew install {package.brew}",
            file=sys.stderr,
        )
    return not missing


def _missing(names: list[str]) -> list[str]:
    return [name for name in names if name in PACKAGES and not all(map(which, PACKAGES[name].programs))]


def _install_from_conda_forge(name: str) -> None:
    """Ends by writing a script that starts the program, so an installation that was cut short is done again."""
    program, package = CONDA_PACKAGES[name]
    script = CONDA_FOLDER / "bin" / program
    if script.exists():
        return
    script.parent.mkdir(parents=True, exist_ok=True)
    folder = CONDA_FOLDER / name
    create = ["micromamba", "create", "-qy", "-p", str(folder), "--override-channels", "-c", "conda-forge", package]
    start = [str(folder / "bin" / program)]
    if sys.platform == "linux" and platform.machine() != "x86_64":
        # Builds for Arm are not always to be had, so this emulates the one for x86-64, with that system's C library.
        create = ["env", "CONDA_OVERRIDE_GLIBC=2.36", *create, "sysroot_linux-64", "--platform", "linux-64"]
        start = [_emulator(), "-L", str(folder / "x86_64-conda-linux-gnu" / "sysroot"), *start]
    subprocess.run(create, check=True)
    script.write_text(f'#!/bin/sh\nexec {shlex.join(start)} "$@"\n')
    script.chmod(0o755)


def _emulator() -> str:
    """Unpacked from Debian's package. Installing that would change how the whole machine runs foreign programs."""
    own = CONDA_FOLDER / "bin" / "qemu-x86_64-static"
    if not own.exists():
        with tempfile.TemporaryDirectory() as folder:
            # A fresh machine has no package lists, and only root may write the system's.
            Path(folder, "partial").mkdir()
            apt = ["apt-get", "-qq", "-o", f"Dir::State::Lists={folder}", "-o", f"Dir::Cache={folder}"]
            apt += ["-o", "APT::Sandbox::User=root"]
            subprocess.run([*apt, "update"], check=True)
            # From Debian 13 on, the second package only has links to the programs of the first.
            subprocess.run([*apt, "download", "qemu-user", "qemu-user-static"], cwd=folder, check=True)
            for archive in Path(folder).glob("*.deb"):
                subprocess.run(["dpkg-deb", "-x", archive, folder], check=True)
            shutil.copy(Path(folder, "usr", "bin", own.name), own)
    return str(own)


def _try_to_install(names: list[str]) -> None:
    def packages(manager: str) -> list[str]:
        return [package for name in names for package in getattr(PACKAGES[name], manager).split()]

    sudo = [] if os.geteuid() == 0 else ["sudo"] if sys.stdin.isatty() else ["sudo", "-n"]
    can_be_root = not sudo or shutil.which("sudo")
    if can_be_root and shutil.which("apt-get"):
        apt = [*sudo, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
        commands = [[*apt, "update"], [*apt, "install", "-y", "--no-install-recommends", *packages("apt")]]
    elif can_be_root and shutil.which("dnf"):
        commands = [[*sudo, "dnf", "install", "-y", *packages("dnf")]]
    elif shutil.which("brew"):
        commands = [["brew", "install", *packages("brew")]]
    else:
        return
    print(f"Installing {', '.join(names)} with the system's package manager:", flush=True)
    for command in commands:
        print(f"  {shlex.join(command)}", flush=True)
        subprocess.run(command, check=False)
