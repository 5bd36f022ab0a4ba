"""What a class or a function is made of, for the code that stores results and the code that compares arguments."""

from __future__ import annotations

import dataclasses
import inspect
import sys
from functools import lru_cache, partial
from typing import Any

if sys.version_info >= (3, 14):
    from annotationlib import Format, get_annotations

    # By default these evaluate every annotation, and a name that is imported under TYPE_CHECKING raises NameError.
    signature_of = partial(inspect.signature, annotation_format=Format.FORWARDREF)
    annotations_of = partial(get_annotations, format=Format.FORWARDREF)
else:
    signature_of = inspect.signature
    annotations_of = inspect.get_annotations


@lru_cache(1024)
def fields_of(kind: Any) -> tuple[str, ...] | None:
    """The field names of a dataclass, a msgspec ``Struct``, a named tuple or an attrs class."""
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    if hasattr(kind, "__attrs_attrs__"):
        return tuple(field.name for field in kind.__attrs_attrs__)
    return getattr(kind, "_fields" if issubclass(kind, tuple) else "__struct_fields__", None)


def is_model(kind: type) -> bool:
    """Whether it is a Pydantic 2 model. An app that has not imported Pydantic has none."""
    pydantic = sys.modules.get("pydantic")
    return pydantic is not None and hasattr(kind, "model_validate_json") and issubclass(kind, pydantic.BaseModel)
