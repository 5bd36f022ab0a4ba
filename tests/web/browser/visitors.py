"""A small site with a login, a cart and forms, and the ways in which a browser visits it."""

import threading
from contextlib import contextmanager
from uuid import uuid4

from cachelib import SimpleCache
from flask import Flask, flash, get_flashed_messages, redirect, render_template_string, request, session
from flask_login import LoginManager, UserMixin, current_user, login_user, logout_user
from flask_session import Session
from flask_wtf import FlaskForm
from wtforms import HiddenField, StringField
from wtforms.validators import Regexp

from flask_idem import Idempotency, from_form, idempotent, signals

SESSIONS = ["cookie", "server", "server with a new id at login"]
PAGE = """<!doctype html><title>{{ request.path }}</title>{{ idempotency_script() if config.SCRIPT }}%s"""
LOGIN = """<form method=post>{{ idempotency_field() }}
<input name=user><input name=password type=password><button>Log in</button></form>"""
CHECKOUT = "<form method=post>{{ idempotency_field() }}<input name=address><button>Pay</button></form>"
SIGNUP = "<form method=post>{{ form.hidden_tag() }}{{ form.name() }}<button>Save</button></form><p>{{ form.errors }}"


class User(UserMixin):
    def __init__(self, id):
        self.id = id


class SignupForm(FlaskForm):
    idempotency_key = HiddenField(default=lambda: str(uuid4()))
    name = StringField(validators=[Regexp(r"[a-z]+$", message="Only letters")])


def page(body, **values):
    return render_template_string(PAGE % body, **values)


def bare_site(**options):
    app = Flask(__name__)
    app.config.update(TESTING=True, PROPAGATE_EXCEPTIONS=False, SECRET_KEY="secret")
    app.idem, app.runs = Idempotency(app, **options), []
    return app


def make_site(sessions="cookie", *, script=False, **options):
    app = bare_site(**options)
    app.config["SCRIPT"] = script
    if sessions != "cookie":
        app.config.update(SESSION_TYPE="cachelib", SESSION_CACHELIB=SimpleCache())
        Session(app)
    LoginManager(app).user_loader(User)
    form_route = idempotent(key=from_form())

    @app.get("/")
    def home():
        state = current_user.get_id(), get_flashed_messages(), session.get("cart", {})
        return page("<p id=state>{{ state | tojson }}</p>", state=state)

    @app.route("/login", methods=["GET", "POST"])
    @form_route
    def login():
        if request.method == "GET":
            return page(LOGIN)
        app.runs.append(request.form["password"])
        if request.form["password"] != "right":
            return page(LOGIN.replace("{{ idempotency_field() }}", SAME_KEY) + "<p>Wrong password")
        login_user(User(request.form["user"]), remember="remember" in request.form)
        flash("Welcome")
        if "new id" in sessions:
            app.session_interface.regenerate(session)
        return redirect("/", 303)

    @app.get("/logout")
    def logout():
        logout_user()
        session.clear()
        return redirect("/")

    @app.get("/put/<item>")
    def put(item):
        session["cart"] = {**session.get("cart", {}), item: 1}
        return redirect("/")

    @app.route("/checkout", methods=["GET", "POST"])
    @form_route
    def checkout():
        if request.method == "GET":
            return page(CHECKOUT)
        app.runs.append(request.form["address"])
        session.pop("cart", None)
        flash("Thanks")
        return redirect(f"/?order={len(app.runs)}", 303)

    @app.route("/signup", methods=["GET", "POST"])
    @form_route
    def signup():
        form = SignupForm()
        if form.is_submitted():
            app.runs.append(form.name.data)
        return redirect("/", 303) if form.validate_on_submit() else page(SIGNUP, form=form)

    return app


SAME_KEY = '<input type=hidden name=idempotency_key value="{{ request.form.idempotency_key }}">'


class Hold:
    """Stops the next request that wins a key, until ``release``."""

    def __init__(self):
        self.holding, self.released = threading.Event(), threading.Event()
        self.release = self.released.set

    def __call__(self, app, event):
        if not self.holding.is_set():
            self.holding.set()
            assert self.released.wait(60)


@contextmanager
def holding(app):
    hold = Hold()
    with signals.key_claimed.connected_to(hold, app):
        try:
            yield hold
        finally:
            hold.release()
