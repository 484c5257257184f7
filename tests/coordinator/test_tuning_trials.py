"""The order in which fine-tuning's settings are tried."""

import itertools

import pytest

from sunfed.protocol.model_card import Tuning
from sunfed_coordinator.courses import tuning
from sunfed_coordinator.state.progress import TuningTrial


def blocks(verdicts):
    """Return the blocks that are trained, if those after the last verdict all fail."""
    verdicts, trials = itertools.chain(verdicts, itertools.repeat(False)), [TuningTrial()]
    while len(trials) < 100 and (trial := tuning.following(trials[-1], next(verdicts))):
        trials.append(trial)
    return trials


def test_whatever_the_verdicts_each_setting_fails_once_at_most_and_then_it_ends():
    for verdicts in itertools.product([False, True], repeat=8):
        trials = blocks(verdicts)
        assert len(trials) <= sum(verdicts) + len(tuning.SETTINGS)
        for (before, after), adopted in zip(itertools.pairwise(trials), (*verdicts, *[False] * 9), strict=False):
            assert after.setting == before.setting if adopted else before.setting < after.setting < len(tuning.SETTINGS)


def test_data_that_nothing_helps_costs_one_trial_of_each_setting_on_part_of_the_weights():
    assert [tuning.steps(trial) for trial in blocks([])] == [tuning.TRIAL_STEPS, tuning.BLOCK_STEPS]
    assert all(tuning.SETTINGS[trial.setting].share < 1 for trial in blocks([]))


def test_it_goes_on_for_as_long_as_it_gains():
    assert [trial.blocks for trial in blocks([True] * 30) if trial.setting == 0] == list(range(31))


@pytest.mark.parametrize("setting", range(len(tuning.SETTINGS)))
@pytest.mark.parametrize("adopted", [0, 1])
def test_the_rate_warms_up_and_falls_and_fits_an_invitation(setting, adopted):
    trial = TuningTrial(setting=setting, blocks=adopted)
    sent = [Tuning.model_validate(tuning.for_step(trial, step).model_dump()) for step in range(tuning.steps(trial))]
    rates = [it.rate for it in sent]
    assert {it.local_steps for it in sent} == {tuning.SETTINGS[setting].local_steps}
    assert rates[-1] < rates[0] < max(rates) == tuning.SETTINGS[setting].rate


@pytest.mark.parametrize(
    ("local", "validation", "gain", "again"),
    [
        (True, 0.7, 0.002, True),
        (True, 0.97, 0.015, False),
        (False, 0.9, 0.03, True),
        (False, 0.8, 0.03, False),
        (False, 0.98, 0.005, False),
    ],
)
def test_a_block_is_repeated_while_there_is_much_to_gain(local, validation, gain, again):
    assert tuning.is_worth_repeating(TuningTrial(setting=0 if local else 1), validation, gain) == again
