"""A step that an earlier attempt took: whether this call is the same one, and the outcome that it gets."""

from __future__ import annotations

import logging
from typing import Any

from ..halts import KEEP_TYPES, PATCH_IT, RESTORE_KEY, Misfit
from ..outages import summarise
from ..record import Step
from .call import StepCall
from .failures import unpack_failure
from .log import Failure
from .results import UNFIT
from .spec import hash_in

logger = logging.getLogger("flask_idem")


def check_same_call(step: StepCall, known: Step) -> None:
    """Stop the run unless ``known`` is a checkpoint of this very call.

    Otherwise this call would get another call's outcome, or reuse that call's derived key.
    """
    run = step.run
    this = step.started
    if known.name != this.name:
        fix = (
            f"{PATCH_IT} If {known.name!r} went out without a patch, also pass adds={known.name!r}."
            f" If the step was only renamed, give it its old name: @step(name={known.name!r})."
        )
        run.stop(Misfit(f"An earlier attempt took the step {known.name!r} where this one takes {this.name!r}.", fix))
    if run.is_cleared and known.state == "started":
        return
    if known.function and this.function and not _is_same_function(step, known):
        fix = f"If its function has moved, give it its name: @step(name={known.name!r})."
        run.stop(Misfit(f"An earlier attempt took the step {this.name!r} with another function of that name.", fix))
    if known.arguments and this.arguments and not _has_same_arguments(step, known):
        fix = f"Put what differs between attempts, such as now() or uuid4(), in a step of its own. {PATCH_IT}"
        run.stop(Misfit(f"An earlier attempt took the step {this.name!r} with other arguments.", fix))


def _is_same_function(step: StepCall, known: Step) -> bool:
    if known.function == step.started.function:
        return True
    return any(known.function == hash_in(step.run.root, name) for name in step.spec.other_names)


def _has_same_arguments(step: StepCall, known: Step) -> bool:
    if known.arguments == step.started.arguments:
        return True
    is_format_3 = known.began is None
    return is_format_3 and known.arguments == hash_in(step.run.root, step.spec.canonical_json(step.call, older=True))


def recall(step: StepCall, known: Step, call: tuple[object, ...]) -> Any:
    """Return the saved result, or raise the saved failure."""
    run = step.run
    log = run.steps
    log.use(known)
    if known.state == "skipped":
        logger.warning("%s goes on without the step %r, which was cut off.", str(run.claim.listener), known.name)
        return None
    if known.changed_arguments:
        run.stop_for_good(f"The step {known.name!r} changed its argument in place, which this attempt would not see.")
    if known.result is None and known.state == "failed":
        run.stop_for_good(f"The step {known.name!r} was interrupted, and the code went on without it.")
    if known.result is None:
        run.stop_for_good(f"The step {known.name!r} has run, but its result was not kept.")
    data = run.claim.keyspace.secrets.older.value(known.result, known.encrypted, run.root, known.index)
    if data is None:
        run.stop(Misfit(f"The step {known.name!r} has run, but no encryption key opens its result.", RESTORE_KEY))
    try:
        if known.state == "finished":
            log.result_bytes += len(data)
            return step.spec.codec.decode(data)
        error = unpack_failure(data)
    except UNFIT as unfit:
        detail = f"The step {known.name!r} has run, but its result no longer loads: {summarise(unfit)}."
        run.stop(Misfit(detail, KEEP_TYPES))
    # A loop may now try the step again. If the earlier attempt's next try took a new place, so must this one's.
    # Otherwise that try keeps this place, and gets this failure again.
    following = log[known.index + 1] if step.spec.has_place else None
    has_moved_on = following is not None and following.call == known.call
    log.note_failure(Failure(error, known.index, None if has_moved_on else call, is_saved=True))
    raise error
