"""The request's pointer, in the cases that deserve a name. The model tries it in every order."""

import pytest

from flask_idem.stores import MemoryStore

from .claims import running, verdict

POINTER = "idem:pointer"


def test_a_rotated_key_waits_for_the_first_try_and_runs_if_that_is_declined(store):
    first = running(store, pointer=POINTER)
    assert verdict(store, "idem:rotated", pointer=POINTER) == "in_progress"
    first.release()
    assert [store.read(name) for name in ("idem:a", "idem:rotated", POINTER)] == [None] * 3
    running(store, "idem:rotated", pointer=POINTER).hold()
    assert verdict(store, pointer=POINTER) == "elsewhere"


@pytest.mark.parametrize("verifier", ["", "jwt"], ids=["unverified", "verified in another way"])
@pytest.mark.parametrize("declined", [0, 1], ids=["first declined", "second declined"])
def test_a_shared_pointer_stands_for_the_user_who_has_run(verifier, declined):
    store = MemoryStore()
    users = [running(store, name, pointer=POINTER, verifier="login") for name in ("idem:ann", "idem:bob")]
    users.pop(declined).release()
    users.pop().answer()
    assert verdict(store, "idem:retry", pointer=POINTER, verifier=verifier) == "elsewhere"
