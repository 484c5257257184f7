"""Equations 1 to 3 of the energy paper."""

import math


def time_to_full_s(capacity_j: float, stored_j: float, solar_w: float, load_w: float) -> float:
    """T_full, equation 1. Infinite when the battery is not gaining."""
    return (capacity_j - stored_j) / (solar_w - load_w) if solar_w > load_w else math.inf


def threshold_j(capacity_j: float, solar_w: float, load_w: float) -> float:
    """E_th, equation 2. Infinite without sun."""
    return capacity_j * load_w / solar_w if solar_w > 0 else math.inf


def margin_j(stored_j: float, threshold_j: float) -> float:
    """ΔE, equation 3."""
    return stored_j - threshold_j
