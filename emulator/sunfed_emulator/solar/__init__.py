"""Sunlight for emulated nodes: synthetic, or read from the files that people have."""

from sunfed_emulator.solar.settings import ReaderSettings, SolarSettings
from sunfed_emulator.solar.sources import suns
from sunfed_emulator.solar.sun import Sun

__all__ = ["ReaderSettings", "SolarSettings", "Sun", "suns"]
