from contextlib import ExitStack

import pytest
from blinker import Signal
from flask import Flask

from flask_idem import Idempotency, idempotent, signals, step
from flask_idem.stores import MemoryStore

from .helpers import Counter, make_app


@pytest.fixture
def app():
    return make_app()


@pytest.fixture
def client(app):
    return app.test_client()


@pytest.fixture
def runs():
    return Counter()


@pytest.fixture
def cover(app, runs):
    """``cover(**options)`` routes a covered view, by default the counting one."""

    def add(view=runs, rule="/", **options):
        app.add_url_rule(rule, rule, idempotent(**options)(view), methods=["POST"])

    return add


@pytest.fixture
def events():
    seen = []

    def note(app, event):
        seen.append(event)

    with ExitStack() as stack:
        for signal in vars(signals).values():
            if isinstance(signal, Signal):
                stack.enter_context(signal.connected_to(note))
        yield seen


@pytest.fixture
def shop():
    """``shop(view)`` is an app with that view. ``shop.step("a")`` is a step that notes each time it runs."""

    def build(view, store=None, **options):
        app = Flask(__name__)
        app.config.update(TESTING=True, PROPAGATE_EXCEPTIONS=build.propagate)
        app.idem = Idempotency(app, **{"store": store or build.store, "resumable": True, **options})
        app.add_url_rule("/", "view", idempotent(view), methods=["POST"])
        app.note_id = signals.key_claimed.connect(lambda _, event: setattr(build, "id", event.id), app)
        app.client = app.test_client()
        return app

    def new_step(name, then=lambda: None, **options):
        def work():
            build.ran.append(name)
            then()
            return f"{name}{len(build.ran)}"

        return step(work, name=name, **options)

    build.ran, build.step, build.store, build.propagate = [], new_step, MemoryStore(), False
    return build
