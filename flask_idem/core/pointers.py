"""A run has one record. Any other name under which its retry may come holds a pointer to that record.

A record's name has the caller in it, and a caller may look like another on its retry: it has logged in, or its API key
was rotated. So each claim also takes the **request's pointer**, whose name comes from the key and the request alone.
Whoever finds that taken has met the same request from somebody else, and does not run. The one exception is two
verified callers, such as two logged-in users, who are known to differ.

A pointer has no state and no ending. It counts only while its record stands.
"""

from __future__ import annotations

from typing import NamedTuple

from msgspec import Struct

from ..stores.base import Store
from ..stores.summary import TOKEN_BYTES
from .record import SIDE_VALUE, data_of

#: The ways in which a caller can be verified. The place of each is part of the stored format.
VERIFIERS = ("", "scope", "ip", "login", "jwt", "session", "remote")
_USERS = VERIFIERS[3:]
# Formats 2 and 3 have this after the record's name, where its caller was some kind of user.
_ANY_USER = " user"
# The byte after the token has these bits, and then the verifier's place.
_POINTER = 0x80
_SHARED = 0x40
_FOREIGN = 0x20
_VERIFIER = 0x1F


class Target(NamedTuple):
    """What a pointer says."""

    name: str
    #: How the record's caller was verified. Empty where the pointer makes no exception for anybody.
    verifier: str = ""
    #: A second verified caller has passed. The pointer now stands for more records than the one that it names.
    is_shared: bool = False
    #: The record is named by other settings than the pointer, under ``previous=``. It may be in another store.
    is_foreign: bool = False

    def lets_pass(self, verifier: str) -> bool:
        """Only callers who were verified in the same way are known to differ. One person may have two logins."""
        return verifier in _USERS if self.verifier == _ANY_USER else self.verifier == verifier != ""


class Pointer(Struct):
    """A name at which a claim puts a pointer to its record."""

    store: Store
    name: str
    #: It is a request's pointer, and not a name that a record could have.
    is_of_request: bool = False
    verifier: str = ""
    #: Its name comes from other settings than the record's, under ``previous=``.
    is_foreign: bool = False
    #: What the claim has written there.
    value: bytes = b""


def pack_pointer(
    token: bytes, name: str, verifier: str = "", is_shared: bool = False, is_foreign: bool = False
) -> bytes:
    """After the token, it takes the fields of a :class:`Target`."""
    marks = _POINTER | _SHARED * is_shared | _FOREIGN * is_foreign | VERIFIERS.index(verifier)
    return b"%b%c%b" % (token, marks, name.encode())


def unpack_pointer(value: bytes) -> Target | None:
    """``None`` if the value is no pointer."""
    marks = value[TOKEN_BYTES : TOKEN_BYTES + 1]
    if marks != SIDE_VALUE and not (marks and marks[0] & _POINTER and marks[0] & _VERIFIER < len(VERIFIERS)):
        return None
    name, suffix, _ = data_of(value).decode(errors="replace").partition(_ANY_USER)
    if marks == SIDE_VALUE:
        return Target(name, suffix)
    return Target(name, VERIFIERS[marks[0] & _VERIFIER], bool(marks[0] & _SHARED), bool(marks[0] & _FOREIGN))
