"""The key and the refusals, in an OpenAPI document from flask-smorest, APIFlask or plain apispec."""

from __future__ import annotations

import re
from collections import defaultdict
from copy import deepcopy
from typing import Any

from flask import Flask, current_app, has_app_context

from ..errors import PROBLEM_JSON, REASONS, RETRYABLE, ConfigurationError
from ..options import Policy
from ..stores.extras import needs_extra
from ..web.declaring.startup import runtime_of
from ..web.request.key import FORM_TYPES, places_of
from ..web.response.stored import REPLAYED

with needs_extra("openapi"):
    from apispec import APISpec, BasePlugin

Object = dict[str, Any]

# OpenAPI's patterns are JavaScript's, without flags. Written there, one of these would refuse keys that are valid.
_PYTHON_ONLY = re.compile(r"\(\?[^:=!]|\\[AZzpP]|\[\[:|[*+?}]\+")
_FLAGS = re.IGNORECASE | re.VERBOSE


class IdempotencyPlugin(BasePlugin):
    """Adds the key and the refusals to each covered operation: ``APISpec(..., plugins=[IdempotencyPlugin(app)])``.

    :param app: By default the one that is current when the document is rendered.
    """

    def __init__(self, app: Flask | None = None) -> None:
        self._app = app

    def init_spec(self, spec: APISpec) -> None:
        # Operations are added as blueprints are registered, before coverage is known. So this waits for the rendering.
        render = spec.to_dict
        vars(spec)["to_dict"] = lambda: _Document(deepcopy(render())).describe(self._find_app())

    def _find_app(self) -> Flask:
        if self._app is None and not has_app_context():
            raise ConfigurationError(
                "The OpenAPI document was rendered outside an app context. Name its app: IdempotencyPlugin(app)."
            )
        return self._app or current_app


class _Document:
    def __init__(self, root: Object) -> None:
        self._root = root
        self._is_swagger = "swagger" in root

    def describe(self, app: Flask) -> Object:
        runtime = runtime_of(app)
        routes = runtime.resolve(warn=False).routes.values()
        has_login = runtime.knows_a_login
        for route in routes:
            for path in {re.sub(r"<(?:[^<>]*:)?(\w+)>", r"{\1}", rule.rule) for rule in route.rules}:
                item = self._root.get("paths", {}).get(path, {})
                if route.policy and route.policy.mode == "enforce" and (method := route.method.lower()) in item:
                    item[method] = operation = deepcopy(item[method])  # Several verbs may share one.
                    self._add_key(operation, item.get("parameters", []), route.policy)
                    self._add_responses(operation, route.policy, _refusals(route.policy, path, has_login))
        return self._root

    def _add_key(self, operation: Object, shared: list[Object], policy: Policy) -> None:
        declared = map(self._follow, [*shared, *operation.get("parameters", [])])
        headers = [parameter.get("name", "").lower() for parameter in declared if parameter.get("in") == "header"]
        source = next((source for source in policy.key if source.kind == "header"), None)
        if source is None or source.name.lower() in headers:
            return
        schema: Object = {"type": "string", "minLength": 1, "maxLength": policy.max_key_length}
        if (pattern := policy.key_pattern) and not pattern.flags & _FLAGS and not _PYTHON_ONLY.search(pattern.pattern):
            schema["pattern"] = f"^(?:{pattern.pattern})$"
        description = "A unique value, such as a UUID. Send the same one with each retry, and the request runs once."
        places = [each for each in policy.key if each.kind != "form" or self._takes_form(operation)]
        parameter = {"name": source.name, "in": "header", "required": policy.required is True and len(places) == 1}
        operation.setdefault("parameters", []).append({**parameter, **self._typed(description, schema)})

    def _takes_form(self, operation: Object) -> bool:
        media_types = self._follow(operation.get("requestBody", {})).get("content", ())
        fields = (self._follow(parameter).get("in") == "formData" for parameter in operation.get("parameters", []))
        return any(media_type in FORM_TYPES for media_type in media_types) or any(fields)

    def _add_responses(self, operation: Object, policy: Policy, refusals: dict[int, list[str]]) -> None:
        own = operation.get("responses", {})
        responses = operation["responses"] = {str(getattr(code, "value", code)): own[code] for code in own}

        def response(status: int, description: str) -> Object:
            merged = responses[str(status)] = deepcopy(self._follow(responses.get(str(status), {})))
            merged["description"] = "\n\n".join(filter(None, [merged.get("description"), description]))
            return merged

        if policy.on_duplicate == "replay":
            for status in policy.store_statuses.intersection(int(code) for code in responses if code.isdecimal()):
                header = self._typed(
                    "Present when this repeats the first answer.", {"type": "string", "enum": ["true"]}
                )
                response(status, "").setdefault("headers", {})[REPLAYED] = header
        elif policy.on_duplicate < 300:
            response(policy.on_duplicate, "A duplicate of a finished request gets this status, with no body.")

        for status, reasons in refusals.items():
            lines = [f"- `{reason}`: {REASONS[reason].detail}" for reason in reasons]
            if "key_invalid" in reasons:
                lines.append(f"\nThe key goes in {places_of(policy)}.")
            # A status of its own hides the app's catch-all, which still describes the app's errors.
            if not self._is_swagger and (catch_all := responses.get(f"{status // 100}XX", responses.get("default"))):
                responses.setdefault(str(status), catch_all)
            refusal = response(status, "\n".join(lines))
            if set(reasons).intersection(RETRYABLE):
                header = self._typed("Seconds to wait, where a retry can succeed.", {"type": "integer"})
                refusal.setdefault("headers", {}).setdefault("Retry-After", header)
            self._add_problem(refusal, reasons)

    def _add_problem(self, response: Object, reasons: list[str]) -> None:
        members: Object = {name: {"type": "string"} for name in ("type", "title", "detail")}
        members.update(status={"type": "integer"}, reason={"type": "string", "enum": reasons})
        schema: Object = {"type": "object", "required": list(members), "properties": members}
        if self._is_swagger:
            response.setdefault("schema", schema)
        else:
            media = response.setdefault("content", {}).setdefault(PROBLEM_JSON, {})
            media["schema"] = {"anyOf": [media["schema"], schema]} if "schema" in media else schema

    def _typed(self, description: str, schema: Object) -> Object:
        return {"description": description, **(schema if self._is_swagger else {"schema": schema})}

    def _follow(self, value: Object) -> Object:
        if not value.get("$ref", "").startswith("#/"):
            return value
        target = self._root
        for step in value["$ref"].split("/")[1:]:
            target = target.get(step, {})
        return self._follow(target)


def _refusals(policy: Policy, path: str, has_login: bool) -> dict[int, list[str]]:
    possible = {
        "key_missing": policy.required
        and not any(key.kind == "route" and f"{{{key.name}}}" in path for key in policy.key),
        "caller_unknown": "caller" in policy.scope_by and (policy.scope or has_login),
        "key_reused": policy.fingerprint is not False,
        "duplicate": policy.on_duplicate != "replay" and policy.on_duplicate >= 300,
        "store_unavailable": policy.transaction or not policy.fail_open,
    }
    refusals = defaultdict(list)
    for reason, (status, *_) in REASONS.items():
        if possible.get(reason, True):
            refusals[int(policy.on_duplicate) if reason == "duplicate" else status].append(reason)
    return refusals
