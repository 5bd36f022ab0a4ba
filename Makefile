PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTHONS := $(shell sed -n 's/.*"Programming Language :: Python :: \(3\.[0-9]*\)".*/\1/p' setup.py)
OLDEST := $(firstword $(PYTHONS))
NEWEST := $(lastword $(PYTHONS))
# Tests spend much of their time waiting, so more processes than cores pay.
WORKERS ?= 6
PYTEST := $(BIN)/python -m pytest --dist worksteal
DENO := DENO_NO_UPDATE_CHECK=1 $(BIN)/deno
SCRIPTS := flask_idem/web/browser/static
EVERYDAY := --ignore tests/servers --ignore tests/chaos --ignore tests/packaging
NOT_QUICK := cli contrib example integrations manual/test_pages.py testing/test_client_and_faults.py \
  formats/test_changed_settings.py formats/test_releases.py \
  web/browser/test_chromium.py web/browser/test_forms.py web/browser/test_session_cookies.py
QUICK := -m 'not browser and not slow' $(addprefix --ignore tests/,$(NOT_QUICK))

# The tests start hundreds of interpreters, and each would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo run lint quick test test-servers test-chaos test-packaging test-browser test-lowest test-pythons
.PHONY: docs bench chaos soak servers

demo: $(VENV)/.has-example
	$(BIN)/python -m example_app.demo

# Both run in the background, since a shell runs no trap while it waits for a command in the foreground.
run: $(VENV)/.has-example node_modules
	$(BIN)/flask --app example_app idem resume --watch & resumer=$$!; \
	  $(BIN)/gunicorn -c example_app/gunicorn.conf.py 'example_app:create_app()' & server=$$!; \
	  trap 'kill $$resumer $$server 2>/dev/null; wait' EXIT; \
	  trap exit HUP INT TERM; \
	  wait $$server

lint: $(VENV)/.has-dev $(VENV)/.has-js
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(DENO) lint $(SCRIPTS) && $(DENO) fmt --check --line-width 120 $(SCRIPTS)

quick: $(VENV)/.has-dev
	$(PYTEST) -n 3 -q -rfE --no-servers $(QUICK) $(EVERYDAY) $(ARGS)

test: servers
	$(PYTEST) -n $(WORKERS) -m 'not browser' $(EVERYDAY) $(ARGS)

# The last command runs MariaDB's transaction tests on MySQL, less one that needs MD5(), which MySQL 9.6 lacks.
test-servers: servers $(VENV)/.has-servers
	$(BIN)/python -m tests.support.servers install pgbouncer valkey mysql mongodb
	$(PYTEST) -n 4 tests/servers $(ARGS)
	IDEM_TEST_MYSQL=1 $(PYTEST) -n 2 -o usefixtures=patient_stores \
	  -k '(mariadb or pymysql or two_phase) and not old_and_new_workers' \
	  tests/web/test_transaction*.py tests/stores/sql/test_transactions.py

test-chaos: servers
	$(PYTEST) -n 2 tests/chaos $(ARGS)

test-packaging: $(VENV)/.has-dev
	$(PYTEST) tests/packaging $(ARGS)

test-browser: $(VENV)/.has-dev node_modules
	$(BIN)/python -m tests.support.servers install chromium
	$(PYTEST) -m browser $(ARGS)

# Every "name>=version" in setup.py becomes "name==version", but for typing-extensions: at its floor, the tests would
# get Pydantic 1 and an old Stripe SDK.
test-lowest:
	mkdir -p .venv-lowest
	sed -n 's/.*"\([a-z][a-z-]*\)>=\([0-9.]*\)".*/\1==\2/p' setup.py | grep -v ^typing-ext > .venv-lowest/pins.txt
	python=$$(.ci/python $(OLDEST)) && \
	  PIP_CONSTRAINT=$(CURDIR)/.venv-lowest/pins.txt $(MAKE) .venv-lowest/.has-dev VENV=.venv-lowest PYTHON="$$python"
	$(MAKE) test VENV=.venv-lowest

test-pythons:
	for version in $(OLDEST) $(NEWEST); do \
	  python=$$(.ci/python $$version) && \
	    $(MAKE) quick QUICK="-m 'not browser'" VENV=.venv-$$version PYTHON="$$python" || exit; \
	done

docs: $(VENV)/.has-docs
	$(BIN)/sphinx-build -W --keep-going -q docs docs/_build/html

bench: servers $(VENV)/.has-bench
	$(BIN)/python -m tests.support.servers install wrk mongodb
	$(BIN)/python -m benchmarks $(ARGS)

chaos: servers
	$(BIN)/python -m tests.chaos $(ARGS)

soak: servers
	$(BIN)/python -m tests.soak $(ARGS)

servers: $(VENV)/.has-dev
	$(BIN)/python -m tests.support.servers install

node_modules: package.json | $(VENV)/.has-js
	$(DENO) install --quiet --no-lock
	@touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-example: setup.py | $(BIN)/pip
	$(BIN)/pip install -q --no-compile --disable-pip-version-check -e '.[prometheus,openapi]' flask-sqlalchemy gunicorn
	@touch $@

$(VENV)/.has-%: setup.py | $(BIN)/pip
	$(BIN)/pip install -q --no-compile --disable-pip-version-check -e '.[$*]'
	@touch $@
