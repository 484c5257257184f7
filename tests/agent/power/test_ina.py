import pytest

from sunfed_agent.power.devices import ina, parse_device
from sunfed_agent.power.devices.port import Port
from support.fake_devices import Chip

KINDS = list(Chip.RESET)


@pytest.fixture
def connect(monkeypatch):
    def connect(chip, options="", kind=None):
        monkeypatch.setattr(ina, "SMBus", lambda: chip)
        shunt = "" if chip.kind == "ina260" else f",shunt_mohm={chip.shunt_ohm * 1000}"
        port = Port(parse_device(f"{kind or chip.kind}:/dev/i2c-7{shunt}{options}"), 30)
        assert port.poll(0) is None  # it has only just been set up
        return port

    return connect


@pytest.mark.parametrize("amps", [-1.5, 0, 6.2])
@pytest.mark.parametrize("kind", KINDS)
def test_reads_volts_and_signed_amps(connect, kind, amps):
    sample = connect(Chip(kind, amps=amps)).poll(5)
    assert sample.battery_v == pytest.approx(13.2, abs=0.004) and sample.battery_a == pytest.approx(amps, abs=0.002)


@pytest.mark.parametrize("kind", KINDS)
def test_current_stays_right_through_a_reset(connect, kind):
    port = connect(chip := Chip(kind))
    configured = dict(chip.registers)
    assert configured != Chip.RESET[kind]
    port.poll(5)
    chip.reset()
    assert port.poll(10).battery_a == pytest.approx(-1.5) and chip.registers == configured
    chip.amps, writes = -2.0, len(chip.writes)
    assert port.poll(15).battery_a == pytest.approx(-2.0) and len(chip.writes) == writes


@pytest.mark.parametrize("kind", KINDS)
def test_a_saturated_shunt_is_unknown(connect, kind):
    sample = connect(Chip(kind, amps=-40)).poll(5)
    assert sample.battery_a is None and "range" in sample.fault


def test_a_chip_that_stops_answering_is_unknown_and_is_found_again(connect):
    port = connect(chip := Chip("ina226"))
    port.poll(5)
    chip.present = False
    assert port.poll(40) is None and "Remote I/O error" in port.problem
    chip.present = True
    assert port.poll(45).battery_a == pytest.approx(-1.5)


def test_another_kind_of_chip_is_refused_before_anything_is_written(connect):
    port = connect(chip := Chip("ina3221"), kind="ina226")
    assert "is no INA226" in port.problem and not chip.writes


def test_address_channel_and_polarity(connect):
    port = connect(Chip("ina3221", address=0x41, channel=3), ",address=0x41,channel=3,invert=true")
    assert port.poll(5)[:2] == pytest.approx((13.2, 1.5))


def test_the_ina228_counts_charge_and_says_when_its_count_restarted(connect):
    port = connect(chip := Chip("ina228", shunt_ohm=0.002))
    assert port.poll(5).counted_ah is None
    chip.coulombs = -5400
    assert (port.poll(10).counted_ah, port.poll(10).case_c) == pytest.approx((-1.5, -5))
    chip.reset()
    port.poll(15)
    assert [port.poll(now_s).counted_ah for now_s in (20, 25)] == [None, 0]
