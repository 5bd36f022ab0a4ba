"""SIGTERM in a process that has no handler for it, and in one that has."""

import signal
import subprocess
import sys

import pytest

from tests.support.gunicorn import ROOT

IMPORTS = """
import os, signal, time
from flask import Flask
from flask_idem import Idempotency
from flask_idem.core.keeper import PendingWrite, current_keeper

def make_app():
    return Idempotency(Flask("shop"), store="memory://")

def owe_a_write():
    write = PendingWrite(lambda: print("written", flush=True), deadline=time.monotonic() + 600)
    write.not_before = write.deadline  # So that only a flush runs it.
    current_keeper().endings.add(write)
"""
START = IMPORTS + "make_app()\n"
TERMINATE = "owe_a_write(); os.kill(os.getpid(), signal.SIGTERM)\n"
GEVENT = "from gevent import monkey; monkey.patch_all()\n"


def outcome(code):
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, timeout=100)
    assert result.stderr == ""
    return result.returncode, result.stdout.split()


@pytest.mark.parametrize("patch", ["", GEVENT], ids=["threads", "gevent"])
@pytest.mark.slow
def test_sigterm_still_kills_but_only_after_the_writes(patch):
    # From outside, so that it finds the process waiting.
    send = "owe_a_write(); import subprocess; subprocess.Popen(['sh', '-c', 'sleep 0.2; kill $PPID']); time.sleep(60)"
    assert outcome(patch + START + send) == (-signal.SIGTERM, ["written"])


@pytest.mark.slow
def test_an_earlier_handler_is_left_in_place():
    handler = "import signal; signal.signal(signal.SIGTERM, lambda *_: print('handled'))\n"
    assert outcome(handler + START + TERMINATE) == (0, ["handled", "written"])


@pytest.mark.slow
def test_a_later_handler_that_passes_the_signal_on_still_decides():
    handler = "earlier = signal.signal(signal.SIGTERM, lambda *args: earlier(*args))\n"
    assert outcome(START + handler + TERMINATE + "time.sleep(0.3); print('alive')") == (0, ["alive", "written"])


@pytest.mark.slow
def test_a_forked_child_has_no_handler():
    fork = "os.wait() if os.fork() else print(signal.getsignal(signal.SIGTERM).name)"
    assert outcome(START + fork) == (0, ["SIG_DFL"])


@pytest.mark.slow
def test_the_handler_is_set_by_init_app_and_not_on_import():
    is_set = "print(callable(signal.getsignal(signal.SIGTERM)))\n"
    assert outcome(IMPORTS + is_set + "make_app()\n" + is_set) == (0, ["False", "True"])


@pytest.mark.slow
def test_an_app_can_be_made_off_the_main_thread():
    make = "from concurrent.futures import ThreadPoolExecutor; ThreadPoolExecutor().submit(make_app).result()\n"
    assert outcome(IMPORTS + make + "print(signal.getsignal(signal.SIGTERM).name)") == (0, ["SIG_DFL"])
