"""What the console says about each cause, state, action and outcome."""

from __future__ import annotations

ACTIONS = {
    "resume": "Try again",
    "settle_step": "Settle this step",
    "settle": "Settle the whole",
    "release": "Release",
}

#: When to choose each action.
OCCASIONS = {
    "resume": "What made it fail has been put right.",
    "settle_step": "The step did take effect. Record its result, and the rest can run.",
    "settle": "You have dealt with it yourself. Nothing more runs.",
    "release": "You are sure that the work in doubt took no effect. It may run again.",
}

EXPLANATIONS = {
    "cut_off": "A step began and never finished, so it may have taken effect. Look up its derived key at the service"
    " that it calls.",
    "unknown": "The run failed or was killed half-way, so it may have taken effect. Find out before the key expires:"
    " after that, a retry runs as a new request.",
    "failed": "The workflow raised an error to its caller, so no resumer carries it on. Its finished steps have taken"
    " effect.",
    "max_attempts": "The workflow kept failing, and the resumers have stopped trying. Its finished steps have taken"
    " effect.",
    "misfit": "The deployed code does not fit the steps that were saved. Roll it back or fix it, and then try again.",
    "overdue": "The workflow has been due for some minutes. Check that a resumer is running, and that it keeps up.",
    "slow": "An attempt has been running for a long time. Nothing can be done here until it ends or its worker stops.",
    "locked": "None of the app's secrets opens this record. Put the old secret back.",
}

#: For an item that needs nobody, by its subject's state.
STATES = {
    "running": "It is running now. Wait for it to end.",
    "unknown": "Its last attempt did not finish. A resumer or its caller's retry will carry it on.",
    "released": "It is free to run, and waits for its caller's retry or, if it is a workflow, for a resumer.",
    "done": "It is done. A retry gets the stored answer.",
    "unreadable": "This release can't read its record, which may be damaged or from a newer one.",
}

NOTICES = {
    "released": "Released. The next attempt may run.",
    "settled": "Settled. A retry gets the answer that you gave.",
    "step_settled": "The step is settled.",
    "finished": "The attempt has finished the workflow.",
    "unfinished": "The attempt did not finish the workflow. The history says why.",
    "not_tried": "No attempt was made: another had just begun, or none was safe.",
}

CHANGED = (
    "This key has changed since you looked, so this request did nothing. If you clicked twice, the first click may have"
    " done it. This is how it stands now."
)
