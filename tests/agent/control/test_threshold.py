"""The energy paper's equations 1 to 3, against values worked out by hand."""

import math

import pytest

from sunfed_agent.control import threshold
from sunfed_agent.control.budget import Budget
from sunfed_agent.control.settings import BudgetSettings
from sunfed_agent.power.sensor import Reading

WH = HOUR = 3600


def test_equation_1():
    # 240 - 96 = 144 Wh are missing, and 11 - 5 = 6 W fill them in 24 h.
    assert threshold.time_to_full_s(240 * WH, 96 * WH, 11, 5) == 24 * HOUR
    assert threshold.time_to_full_s(240 * WH, 96 * WH, 5, 5) == math.inf


def test_equation_2():
    assert threshold.threshold_j(240 * WH, 12.5, 5) == 96 * WH  # 5 / 12.5 = 0.4
    assert threshold.threshold_j(240 * WH, 0, 5) == math.inf


def test_equation_3():
    assert threshold.margin_j(150 * WH, 96 * WH) == 54 * WH
    assert threshold.margin_j(90 * WH, 96 * WH) == -6 * WH


@pytest.mark.parametrize(("load", "threshold_wh"), [("total", 140), ("base", 100)])
def test_both_readings_of_p_sys(load, threshold_wh):
    # 24 W for half the day is P_solar = 12 W. 5 W and six hours at +8 W is P_sys = 7 W, or 5 W without them.
    budget = Budget(BudgetSettings(rule="threshold", threshold_load=load), ())
    for step in range(145):
        hour = (step - 1) // 6
        work_w = 8 * (12 <= hour < 18)
        reading = Reading(150 * WH, 240 * WH, 24 * (6 <= hour < 18), 5 + work_w)
        budget.observe(reading, step * 600, work_w)
    margin = budget.margin(reading, 24 * HOUR)
    assert margin.threshold_j == pytest.approx(threshold_wh * WH, rel=1e-4)
    assert margin.energy_j == pytest.approx((150 - threshold_wh) * WH, rel=1e-3)
