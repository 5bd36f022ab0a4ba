from ..extras import needs_extra

with needs_extra("mongodb"):
    from .store import MongoStore

__all__ = ["MongoStore"]
