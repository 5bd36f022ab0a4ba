"""The code of an earlier release, from this repository's history."""

import shutil
import subprocess

import pytest

from .gunicorn import ROOT

RELEASES = {"0.1.0": "5794615", "0.2.0": "b753a5c", "0.3.0": "cc2dbea"}


def code_of(release, tmp_path_factory):
    folder, commit = tmp_path_factory.mktemp("release"), RELEASES[release]
    command = ["git", "-C", ROOT, "archive", "-o", folder / "code.tar", commit, "flask_idem"]
    if not shutil.which("git") or subprocess.run(command, capture_output=True, check=False).returncode:
        pytest.skip(f"needs a git clone with the commit {commit}")
    subprocess.run(["tar", "-xf", "code.tar"], cwd=folder, check=True)
    return folder
