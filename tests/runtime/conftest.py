from tests.web.conftest import app, client, cover, events, runs

__all__ = ["app", "client", "cover", "events", "runs"]
