import pytest

from .pages import run, source_of


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Runs a page, with its SQLite files in this test's folder, and its broker in memory."""
    # Celery would give each later app the tasks of this one, in place of its own of the same names.
    monkeypatch.setattr("celery.app.base.connect_on_app_finalize", lambda callback: None)
    pages = []

    def load(name):
        source = source_of(name).replace("sqlite:///", f"sqlite:///{tmp_path}/")
        source = source.replace('broker="redis://localhost:6379/1"', 'broker="memory://", set_as_current=False')
        pages.append(run(source))
        return pages[-1]

    yield load
    for page in pages:
        if hasattr(page, "db"):
            with page.app.app_context():
                page.db.engine.dispose()
