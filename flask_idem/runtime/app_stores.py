"""The stores that one app's settings name. Each is opened once, however often the settings are read."""

from __future__ import annotations

from flask import Flask

from ..core.errors import ConfigurationError
from ..stores.base import Store
from ..stores.urls import store_from_url


class AppStores:
    def __init__(self, app: Flask) -> None:
        self._app = app
        self._by_url: dict[str, Store] = {}
        self._bound: dict[Store, Store] = {}

    def open(self, source: object, label: str) -> Store:
        """From a URL or a store. ``label`` names the setting in an error."""
        if source is None:
            source = "memory://" if self._app.testing else "sqlite:///idem.sqlite3"
        if isinstance(source, Store):
            return source
        if not isinstance(source, str):
            raise ConfigurationError(
                f"{label} must be a URL or a Store, not a {type(source).__name__}."
                " Wrap a client in its store, as in RedisStore(client) or SQLAlchemyStore(db)."
            )
        if source not in self._by_url:
            try:
                self._by_url[source] = store_from_url(source, self._app.instance_path)
            except ValueError as error:
                raise ConfigurationError(f"{label} {error}.") from None
        return self._by_url[source]

    def bind(self, store: Store) -> Store:
        """The store as this app uses it. Call this late, since the store may ask for the app's database."""
        if store not in self._bound:
            try:
                self._bound[store] = store.for_app(self._app)
            except ValueError as error:
                raise ConfigurationError(str(error)) from error
        return self._bound[store]
