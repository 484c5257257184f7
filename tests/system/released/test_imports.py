"""The names that the docs and examples of release 0.2.0 told users to import."""

import importlib

import pytest

PUBLIC = {
    "sunfed.plugins": ["budget", "selector"],
    "sunfed.units": ["WH_J"],
    "sunfed.learning.own": ["OwnTask"],
    "sunfed.runtime.model": ["Model"],
    "sunfed_agent.control.budget": ["Margin"],
    "sunfed_agent.control.weather": ["Weather"],
    "sunfed_agent.power.devices.driver": ["Driver", "Sample", "signed"],
    "sunfed_agent.power.devices.modbus": ["ModbusController"],
    "sunfed_agent.power.sensor": ["Reading"],
    "sunfed_agent.serving": ["predict"],
    "sunfed_coordinator.selection": ["Candidate", "Occasion"],
    "sunfed_emulator.api": ["InputError", "compare", "emulate"],
}


@pytest.mark.parametrize(("module", "names"), PUBLIC.items())
def test_a_documented_import_still_works(module, names):
    assert [name for name in names if not hasattr(importlib.import_module(module), name)] == []
