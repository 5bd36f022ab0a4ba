"""Each page's Python blocks run as one module, under pytest."""

import os
import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

import flask_idem.stores
import flask_idem.testing
from flask_idem.errors import REASONS
from flask_idem.options import Policy

ROOT = Path(__file__).parents[2]


def code_of(page):
    return "\n\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE))


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if code_of(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    (tmp_path / "page.py").write_text(code_of(page), encoding="utf-8")
    command = [sys.executable, "-m", "pytest", "-q", "page.py"]
    env = {**os.environ, "PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=300)
    assert result.returncode in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED), result.stdout + result.stderr


def test_every_option_and_reason_is_in_the_manual():
    listed = re.findall(r"^\| `([a-z_]+)` \|", (ROOT / "docs/options.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert listed == [field.name for field in fields(Policy)]
    concepts = (ROOT / "docs/concepts.md").read_text(encoding="utf-8")
    assert [reason for reason in REASONS if f"| `{reason}` |" not in concepts] == []


@pytest.mark.parametrize("module", [flask_idem, flask_idem.stores, flask_idem.testing], ids=lambda each: each.__name__)
def test_every_public_name_is_on_the_api_page(module):
    shown = re.findall(r"^\.\. \w+:: (?:\w+\.)*(\w+)", (ROOT / "docs/api.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert set(module.__all__) <= set(shown)


def test_the_readme_lists_every_page():
    linked = set(re.findall(r"\(docs/(\w+)\.md\)", (ROOT / "README.md").read_text(encoding="utf-8")))
    assert linked >= {page.stem for page in ROOT.glob("docs/*.md")} - {"index"}
