"""The trials of fine-tuning: which layers train, how fast and for how long. Validation decides what is tried next."""

from sunfed.protocol.model_card import Tuning
from sunfed_coordinator.state.progress import TuningTrial

# The early layers first, since they are few weights. The gentle rate also finishes what the brisk one began.
BRISK, GENTLE, WHOLE = Tuning(share=0.25, rate=0.5), Tuning(share=0.25, rate=0.125), Tuning(share=1.0, rate=0.1)
SETTINGS = (BRISK, GENTLE, WHOLE)
TRIAL_STEPS, BLOCK_STEPS = 10, 20
MAX_TRIES = 3  # of a block that keeps being given up
WARM_UP_STEPS, LAST_RATE = 3, 0.3


def steps(trial: TuningTrial) -> int:
    """A block is short until fine-tuning has shown that it pays."""
    return BLOCK_STEPS if trial.blocks or trial.has_gained else TRIAL_STEPS


def for_step(trial: TuningTrial, step: int) -> Tuning:
    """The rate warms up, then falls, so that the block ends on steady weights."""
    setting = SETTINGS[trial.setting]
    factor = min((step + 1) / WARM_UP_STEPS, 1.0, LAST_RATE + 2 * (1 - LAST_RATE) * (1 - (step + 1) / steps(trial)))
    return setting.changed(rate=setting.rate * max(factor, LAST_RATE))


def repeated(trial: TuningTrial) -> TuningTrial | None:
    """Return a block that was given up, to be tried again: that says nothing of what it would have gained."""
    given_up = trial.given_up + 1
    return trial.changed(head=None, judged="", gained=False, given_up=given_up) if given_up < MAX_TRIES else None


def following(trial: TuningTrial, gained: bool) -> TuningTrial | None:
    """Return the next block, if there is a reason to expect a gain from one."""
    if gained:
        return TuningTrial(setting=trial.setting, blocks=trial.blocks + 1, has_gained=trial.has_gained)
    # All layers weigh four times as much, so they are tried only on data that small changes alone have helped.
    if SETTINGS[trial.setting] is BRISK or (
        SETTINGS[trial.setting] is GENTLE and trial.blocks and not trial.has_gained
    ):
        return TuningTrial(setting=trial.setting + 1, has_gained=SETTINGS[trial.setting] is BRISK and trial.blocks > 0)
    return None
