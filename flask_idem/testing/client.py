from __future__ import annotations

from io import BytesIO
from typing import Any
from uuid import uuid4

from flask.testing import FlaskClient
from werkzeug.exceptions import HTTPException
from werkzeug.formparser import parse_form_data
from werkzeug.test import EnvironBuilder

from ..options import KeySource
from ..web.declaring.startup import runtime_of
from ..web.request.key import FORM_TYPES


class KeyedClient(FlaskClient):
    """A test client that gives a fresh key, as a header or a form field, to each covered request that has none.

    Set ``app.test_client_class = KeyedClient``, and an existing suite keeps passing.
    """

    def run_wsgi_app(self, environ: dict[str, Any], buffered: bool = False) -> Any:
        sources = self._key_sources(environ)
        variables = [name for source in sources for name in source.variables]
        if not any(name in environ for name in variables):
            field = next((source.name for source in sources if source.kind == "form"), None)
            is_form = environ.get("CONTENT_TYPE", "").startswith(FORM_TYPES)
            if field is not None and (is_form or not variables):
                _add_field(environ, field)
            elif variables:
                environ[variables[0]] = str(uuid4())
        return super().run_wsgi_app(environ, buffered)

    def _key_sources(self, environ: dict[str, Any]) -> tuple[KeySource, ...]:
        app = self.application
        try:
            adapter = app.create_url_adapter(app.request_class(dict(environ)))
            endpoint = adapter.match()[0] if adapter else None
        except HTTPException:
            return ()
        policy = runtime_of(app).policy_at_gate(endpoint, environ["REQUEST_METHOD"])
        return policy.key if policy else ()


def _add_field(environ: dict[str, Any], name: str) -> None:
    body = environ["wsgi.input"].read()
    environ["wsgi.input"] = BytesIO(body)
    unparsed, form, files = parse_form_data({**environ, "wsgi.input": BytesIO(body)})
    if name not in form and not unparsed.read(1):
        media_type = environ.get("CONTENT_TYPE", "").partition(";")[0] or None
        fields = {**form.to_dict(flat=False), **files.to_dict(flat=False), name: str(uuid4())}
        rebuilt = EnvironBuilder(method="POST", data=fields, content_type=media_type).get_environ()
        environ.update({part: rebuilt[part] for part in ("wsgi.input", "CONTENT_TYPE", "CONTENT_LENGTH")})
