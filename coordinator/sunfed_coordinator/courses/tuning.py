"""The trials of fine-tuning: which layers train, how fast and for how long. Validation decides what is tried next."""

from sunfed.protocol.model_card import Tuning
from sunfed_coordinator.state.progress import TuningTrial

# The early layers are few weights, and so few bytes. Local steps go far in a round, and build features anew where the
# pretrained ones are poor; elsewhere they do harm. One gradient a round goes slowly, but however classes are spread.
LOCAL, CENTRAL = Tuning(share=0.25, rate=0.5), Tuning(share=0.25, rate=0.3, local_steps=False)
SETTINGS = (LOCAL, CENTRAL)
TRIAL_STEPS, BLOCK_STEPS = 10, 20
CEILING = 0.98  # beyond it validation cannot show whether another block helps or harms
# Of the errors, that a block must remove for the next, which gains less, to be worth its bytes.
LEAST_CENTRAL_SHARE = 0.2
MAX_TRIES = 3  # of a block that keeps being given up
WARM_UP_STEPS, LAST_RATE = 3, 0.3


def steps(trial: TuningTrial) -> int:
    """Local steps get a short block until they have shown that they pay."""
    return TRIAL_STEPS if SETTINGS[trial.setting] is LOCAL and not trial.blocks else BLOCK_STEPS


def is_worth_repeating(trial: TuningTrial, validation: float, gain: float) -> bool:
    """Of a block that has gained. `validation` is the accuracy before it."""
    is_enough = SETTINGS[trial.setting] is LOCAL or gain >= LEAST_CENTRAL_SHARE * (1 - validation)
    return is_enough and validation + gain < CEILING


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
    is_last = trial.setting + 1 == len(SETTINGS)
    return None if is_last else TuningTrial(setting=trial.setting + 1, has_gained=trial.blocks > 0)
