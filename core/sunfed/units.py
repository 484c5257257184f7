"""Conversions, in one place. Energy is in joules everywhere but in settings and reports, which use Wh."""

HOUR_S = 3600.0
DAY_S = 86400.0
WH_J = 3600.0
