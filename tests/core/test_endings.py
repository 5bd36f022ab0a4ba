"""Every cell of the table of endings, under each option that bears on it."""

from dataclasses import replace

import pytest

from flask_idem.core.endings import Effect, Ending, Fate, Terms, fate_of

DEFAULT = Terms(3600, 30)
RELEASE = replace(DEFAULT, on_error=Fate.GIVE_BACK)
RESUMABLE = replace(DEFAULT, resumable=True)
FATES = {"store": Fate.STORE, "back": Fate.GIVE_BACK, "hold": Fate.HOLD, "crash": Fate.ABANDON}

# A row for each ending; a column for each of: released, rolled back, nothing seen, work done, kept.
TABLES = {
    "default": (DEFAULT, False, """
        back store store store store
        back back  back  store store
        back back  hold  hold  hold
        back back  crash crash hold"""),
    "on_error=release": (RELEASE, False, """
        back store store store store
        back back  back  store store
        back back  back  hold  hold
        back back  crash crash hold"""),
    "on_error=hold, stated": (replace(DEFAULT, on_rollback=Fate.HOLD), False, """
        back store store store store
        back back  back  store store
        back hold  hold  hold  hold
        back back  crash crash hold"""),
    "resumable": (RESUMABLE, False, """
        back store store store store
        back back  back  store store
        back back  crash crash hold
        back back  crash crash hold"""),
    "on_duplicate=200": (replace(DEFAULT, on_refusal=Fate.HOLD), False, """
        back store store store store
        back back  back  hold  hold
        back back  hold  hold  hold
        back back  crash crash hold"""),
    "a rerun": (DEFAULT, True, """
        back store store store store
        back back  hold  store store
        back back  hold  hold  hold
        back back  crash crash hold"""),
    "a rerun with on_error=release": (RELEASE, True, """
        back store store store store
        back back  back  store store
        back back  back  hold  hold
        back back  crash crash hold"""),
    "a resumed run": (RESUMABLE, True, """
        back store store store store
        back back  crash store store
        back back  crash crash hold
        back back  crash crash hold"""),
}  # fmt: skip


@pytest.mark.parametrize("name", TABLES)
def test_every_cell(name):
    terms, in_doubt, table = TABLES[name]
    expected = [[FATES[word] for word in row.split()] for row in table.strip().splitlines()]
    found = [[fate_of(ending, effect, terms, in_doubt=in_doubt) for effect in Effect] for ending in Ending]
    assert found == expected


@pytest.mark.parametrize(("terms", "instead"), [(DEFAULT, Fate.HOLD), (RELEASE, Fate.HOLD), (RESUMABLE, Fate.ABANDON)])
@pytest.mark.parametrize("ending", Ending)
@pytest.mark.parametrize("effect", Effect)
def test_an_answer_that_stopped_short_is_not_stored(terms, instead, ending, effect):
    usual = fate_of(ending, effect, terms)
    expected = usual if usual is not Fate.STORE else Fate.HOLD if effect is Effect.KEPT else instead
    assert fate_of(ending, effect, terms, stopped_short=True) is expected
