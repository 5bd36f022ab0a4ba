"""The files that we serve to browsers, and their addresses."""

from __future__ import annotations

from hashlib import sha256
from importlib.resources import files
from urllib.parse import quote

FOLDER = "/_idempotency/"


class Asset:
    def __init__(self, name: str, filename: str, mimetype: str) -> None:
        #: Without a suffix such as ".js", which a web server in front may look for among its own files.
        self.path = FOLDER + name
        self.mimetype = mimetype
        self.source = (files(__package__) / "web" / "browser" / "static" / filename).read_bytes()
        self.version = f"v={sha256(self.source).hexdigest()[:12]}"

    def url(self, root: str) -> str:
        return f"{quote(root)}{self.path}?{self.version}"


SCRIPT = Asset("script", "idempotency.js", "text/javascript")
RELOADER = Asset("reloader", "reloader.js", "text/javascript")
STYLE = Asset("style", "refusal.css", "text/css")
ASSETS = (SCRIPT, RELOADER, STYLE)
