"""Each way to install works in a clean venv, outside the checkout."""

import shutil
import subprocess
import sys
from zipfile import ZipFile

import pytest

from tests.manual.test_pages import ROOT, code_of

TRY_IT = """
import importlib.resources, sys
from app import app

first, again = (app.test_client().post("/orders", json={"item": "tea"}, headers={"Idempotency-Key": "a"}) for _ in "12")
assert (first.status_code, first.json, again.headers["Idempotent-Replayed"]) == (201, again.json, "true")
assert importlib.resources.files("flask_idem").joinpath("py.typed").is_file()
assert not {"redis", "pymemcache", "sqlalchemy"} & set(sys.modules)

import flask_idem.testing
for module in "stores.sql", "contrib.prometheus", "contrib.opentelemetry", "contrib.openapi":
    try:
        __import__(f"flask_idem.{module}")
    except ModuleNotFoundError as error:
        print(str(error).partition("Run: ")[2])
"""


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source") / "project"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "dist", "__pycache__"))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.test", "-c", "commit.gpgsign=false"]
    for step in ["init"], ["add", "."], ["commit", "-m", "Source"]:
        run(*git, *step, cwd=folder)
    run(sys.executable, "-m", "build", cwd=folder)
    [wheel], [sdist] = folder.glob("dist/*.whl"), folder.glob("dist/*.tar.gz")
    return {"wheel": str(wheel), "sdist": str(sdist), "git": f"git+{folder.as_uri()}"}


def test_the_wheel_holds_every_file_of_the_package_and_no_other(sources):
    files = [path for path in ROOT.glob("flask_idem/**/*.*") if path.suffix != ".pyc" and path.name[0] != "."]
    with ZipFile(sources["wheel"]) as wheel:
        shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert shipped == {path.relative_to(ROOT).as_posix() for path in files}


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_it_installs_runs_the_quickstart_and_names_missing_extras(sources, tmp_path, kind):
    python = tmp_path / "venv" / "bin" / "python"
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", sources[kind], cwd=tmp_path)
    (tmp_path / "app.py").write_text(code_of(ROOT / "README.md"))
    advice = run(python, "-E", "-c", TRY_IT, cwd=tmp_path).splitlines()
    extras = ["sql", "prometheus", "opentelemetry", "openapi"]
    assert advice == [f"pip install 'Flask-Idem[{extra}]'" for extra in extras]
