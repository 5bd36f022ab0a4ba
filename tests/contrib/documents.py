"""Reads an OpenAPI 3 document as a client would."""

import jsonschema

from tests.integrations.apps import REPLAYED


def resolved(document, value):
    while "$ref" in value:
        steps, value = value["$ref"].split("/")[1:], document
        for step in steps:
            value = value[step]
    return value


def assert_described(document, path, method, status, headers, body):
    """``body`` is parsed JSON, where the answer is JSON."""
    responses = document["paths"][path][method]["responses"]
    code = next(code for code in (str(status), f"{status // 100}XX", "default") if code in responses)
    response = resolved(document, responses[code])
    assert {name for name in (REPLAYED, "Retry-After") if name in headers} <= set(response.get("headers", ()))
    if status != 204:
        media = response["content"][headers["Content-Type"].partition(";")[0]]
        jsonschema.validate(body, {**media.get("schema", {}), "components": document.get("components", {})})
