"""The settings for a whole app, read from its config and the constructor, and checked."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from werkzeug.urls import iri_to_uri

from ..core.errors import ConfigurationError
from ..core.secrets import Secrets
from ..options import APP_WIDE, Layer, parse_options, without_app_wide


@dataclass(frozen=True, repr=False)
class Settings:
    #: The options that every route and function starts from: the config's, and then the constructor's.
    layers: list[Layer]
    #: A URL or a store, as it was given. ``None`` where it is not set.
    store: object
    prefix: str
    secrets: Secrets
    docs_url: str | None


def read_settings(
    config: Mapping[str, Any], keywords: Mapping[str, Any], app_secret: object, fallbacks: Sequence[object]
) -> Settings:
    layers: list[Layer] = [
        ("config", parse_options(without_app_wide(config), from_config=True)),
        ("constructor", parse_options(without_app_wide(keywords))),
    ]
    store, prefix, secret, keys, docs_url = (_first(keywords.get(name), config.get(name)) for name in APP_WIDE)
    return Settings(
        layers=layers,
        store=store,
        prefix=checked_prefix(prefix, "IDEM_PREFIX"),
        secrets=_secrets(keys, [secret, app_secret], fallbacks),
        docs_url=None if docs_url is None else _docs_url(docs_url),
    )


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def checked_prefix(value: object, label: str) -> str:
    prefix = str(_first(value, "idem"))
    if not re.fullmatch(r"[A-Za-z0-9_.:-]{1,64}", prefix):
        raise ConfigurationError(f"{label} must be up to 64 letters, digits or any of _.:-, not {value!r}.")
    return prefix


def _docs_url(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r'(https?://|/)[^\s<>"#]*', value):
        raise ConfigurationError(f"IDEM_DOCS_URL must be an http(s) URL or a path, with no #fragment, not {value!r}.")
    return iri_to_uri(value)


def _secrets(keys: Any, secrets: Sequence[object], fallbacks: Sequence[object]) -> Secrets:
    others = _as_bytes(secrets), _as_bytes(fallbacks)
    with suppress(ValueError, TypeError):  # Such an error might show the key.
        text = keys.decode() if isinstance(keys, bytes) else keys
        encryption_keys = _as_bytes(text.replace(",", " ").split() if isinstance(text, str) else text or ())
        if keys is None or encryption_keys:
            return Secrets(encryption_keys, *others)
    raise ConfigurationError(
        "IDEM_ENCRYPTION_KEYS must be Fernet keys, newest first. Make one with Fernet.generate_key()."
    )


def _as_bytes(secrets: Iterable[object]) -> list[bytes]:
    return [_secret_as_bytes(secret) for secret in secrets if secret]


def _secret_as_bytes(secret: object) -> bytes:
    """The text of a wrapper such as Pydantic's ``SecretStr`` is a row of stars, which anyone could guess."""
    if isinstance(secret, (bytes, bytearray)):
        return bytes(secret)
    if isinstance(secret, (str, int)):  # Flask reads digits in the environment as a number.
        return str(secret).encode()
    raise ConfigurationError(f"SECRET_KEY and IDEM_SECRET must be text or bytes, not a {type(secret).__name__}.")
