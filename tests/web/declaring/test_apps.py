"""Several apps on one Idempotency, set up in the ways that factories are."""

import gc
import weakref

import pytest
from flask import Flask

from flask_idem import ConfigurationError, Idempotency
from tests.web.helpers import send


@pytest.fixture
def idem():
    return Idempotency(store="memory://")


def new_app(name="shop"):
    app = Flask(name)
    app.add_url_rule("/", "pay", lambda: "ok", methods=["POST"])
    return app


def give(idem, label):
    """Registers all three kinds, each of which then shows the label."""
    idem.scope(lambda: label)
    idem.recover(lambda: label)
    idem.cover("pay", namespace=label)


def label_of(app):
    send(app.test_client())
    runtime = app.extensions["idem"]
    policy = runtime.coverage.routes["pay", "POST"].policy
    functions = [runtime.keywords.get(name, lambda: None) for name in ("scope", "recover")]
    (label,) = {policy and policy.namespace, *(function() for function in functions)}
    return label


def after_init(idem, label):
    idem.init_app(app := new_app())
    label and give(idem, label)
    return app


def before_init(idem, label):
    app = new_app()
    label and give(idem, label)
    idem.init_app(app)
    return app


def in_its_context(idem, label):
    app = new_app()
    with app.app_context():
        label and give(idem, label)
        idem.init_app(app)
    return app


@pytest.mark.parametrize("serves_at_once", [False, True])
@pytest.mark.parametrize("factory", [after_init, before_init, in_its_context])
def test_each_app_of_a_factory_has_its_own(idem, factory, serves_at_once):
    apps = []
    for label in "abc":
        apps.append(factory(idem, label))
        if serves_at_once:
            send(apps[-1].test_client())
    assert list(map(label_of, apps)) == list("abc")


def test_a_factory_that_registers_before_it_makes_its_app(idem):
    def create_app(label):
        give(idem, label)
        idem.init_app(app := new_app())
        return app

    assert [label_of(app) for app in [create_app(label) for label in "abc"]] == list("abc")


@pytest.mark.parametrize("factory", [after_init, before_init, in_its_context])
def test_a_module_that_a_factory_imports_once_serves_all_of_its_apps(idem, factory):
    apps = [factory(idem, label) for label in ("a", None, None)]
    assert list(map(label_of, apps)) == list("aaa")


def test_a_registration_serves_each_app_without_its_own(idem):
    apps = [after_init(idem, label) for label in ("a", None, "b", None)]
    assert list(map(label_of, apps)) == list("abbb")


def test_inside_an_app_context_it_serves_that_app_alone(idem):
    first, second = after_init(idem, None), after_init(idem, None)
    with first.app_context():
        give(idem, "a")
    idem.init_app(later := new_app("admin"))
    assert list(map(label_of, [first, second, later])) == ["a", None, None]


@pytest.mark.parametrize("factory", [after_init, before_init])
def test_a_factory_that_is_called_inside_an_earlier_apps_context(idem, factory):
    first = factory(idem, "a")
    with first.app_context():
        second = factory(idem, "b")
    assert (label_of(first), label_of(second)) == ("a", "b")


def test_a_factory_works_again_after_a_bad_setting(idem):
    give(idem, "a")
    with pytest.raises(ConfigurationError, match="ttl must be"):
        idem.init_app(new_app(), ttl=0)
    assert label_of(before_init(idem, "b")) == "b"


def test_a_keyword_of_init_app_is_the_apps_own(idem):
    idem.init_app(first := new_app(), scope=lambda: "own")
    second = after_init(idem, None)
    idem.scope(lambda: "shared")
    assert [app.extensions["idem"].keywords["scope"]() for app in (first, second)] == ["own", "shared"]


def test_a_modules_cover_and_a_factorys_both_count(idem):
    idem.cover(ttl=5)
    for app in [after_init(idem, label) for label in "ab"]:
        policy = app.extensions["idem"].resolve().routes["pay", "POST"].policy
        assert (policy.ttl, policy.namespace) == (5, label_of(app))


def test_another_function_that_may_be_meant_for_either_app(idem):
    idem.scope(lambda: "for all")
    first = after_init(idem, None)
    idem.scope(lambda: "for the first, or the second")
    after_init(idem, None)
    with pytest.raises(ConfigurationError, match="given twice"):
        idem.resolve(first)


def test_the_same_cover_twice_before_init_app(idem):
    idem.cover()
    with pytest.raises(ConfigurationError, match="given twice"):
        idem.cover(required=False)


def test_two_scope_functions_for_one_app(idem):
    app = after_init(idem, "a")
    idem.scope(lambda: "b")
    with pytest.raises(ConfigurationError, match=r"@idem\.scope was given twice"):
        idem.resolve(app)


def test_a_cover_without_init_app(idem):
    app = new_app()
    app.testing = True
    idem.cover()
    try:
        with pytest.raises(ConfigurationError, match="init_app"):
            send(app.test_client())
    finally:
        idem.init_app(new_app())
    assert send(new_app("unrelated").test_client()).text == "ok"


def test_a_cover_in_the_context_of_an_app_without_init_app(idem):
    app = new_app()
    app.testing = True
    with app.app_context():
        idem.cover()
    with pytest.raises(ConfigurationError, match="lacks Idempotency"):
        send(app.test_client())


def test_a_cover_on_an_object_that_is_dropped_without_init_app(caplog):
    Idempotency().cover()
    gc.collect()
    assert "init_app(app) never was" in caplog.text


def test_a_cover_after_the_first_request(idem):
    app = after_init(idem, None)
    send(app.test_client())
    with pytest.raises(ConfigurationError, match="after the first request"):
        idem.cover()


def test_an_app_that_is_let_go_is_collected(idem, idle_keeper):
    def create_app():
        idem.init_app(app := new_app())
        idem.scope(lambda: app.name)
        idem.cover()
        send(app.test_client())
        return weakref.ref(app)

    references = [create_app() for _ in range(3)]
    gc.collect()
    assert [reference() for reference in references[:-1]] == [None, None]
