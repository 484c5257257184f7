"""No path or file name is in what a node's host lets out, whichever field it was in."""

from types import SimpleNamespace

import msgpack
import pytest

from sunfed.privacy.redaction import redacted
from sunfed.protocol import codes, messages
from sunfed.protocol.events import Send, Tick
from sunfed.protocol.history import Slept, Turn
from sunfed.protocol.messages import COORDINATOR, Decline, Offer, Report, StationStatus
from sunfed.service.host import Host, Ports
from support.reporting_fleet import STATUS

FAULTS = [
    "there is no folder /media/Dr. Secret's disk. Mount its disk",
    "PermissionError: [Errno 13] Permission denied: 'C:\\Users\\Secret'",
    "cannot identify image file 'Mrs Secret at 12 High St.JPG'",
    "secret.7z is no picture",
    "task.secret.png is damaged",
]


def sent_by_host(*said):
    payloads = []
    actions = [Send(COORDINATOR, message) for message in said]
    machine = SimpleNamespace(handle=lambda *_: actions, carried=lambda *_: [])
    ports = Ports(None, None, None, None, lambda *it: payloads.append(it[2]), None, lambda: True, None)
    Host("pole", machine, ports).handle(Tick(), 0)
    return payloads


@pytest.mark.parametrize("fault", FAULTS)
def test_no_field_carries_one(fault):
    figures = {"stored_j": 0, "margin_j": 0, "spare_bytes": 0, "link_bps": 1, "samples": 0, "latency_s": 0, "cost_j": 0}
    offer = Offer(turn=0, terms=None, reason=fault, code=codes.NO_DATA, expires_in_s=0, next_in_s=0, **figures)
    rows = Turn(round=1, margin_j=2, reason=fault), Slept(duration_s=1, reason=fault)
    report = Report(
        journal=0,
        clock_s=0,
        first=0,
        status=STATUS.changed(reason=fault, station=StationStatus(fault=fault)),
        rows=tuple((0, row.KEY, msgpack.packb(row.sent_fields())) for row in rows),
    )
    payloads = sent_by_host(offer, Decline(round=1, reason=fault), report)
    assert not any(b"secret" in payload.lower() for payload in payloads)
    offer, decline, heard = map(messages.decode, payloads)
    assert offer.reason.startswith("task.data cannot be read") and "own log" in decline.reason
    assert heard.status.reason == heard.status.station.fault == decline.reason
    assert Turn.model_validate(msgpack.unpackb(heard.rows[0][2])) == rows[0].changed(reason=decline.reason)
    assert report.status.reason == fault  # which the node's own status shows


def test_the_kind_of_fault_is_kept():
    assert "(PermissionError: Permission denied)" in redacted(FAULTS[1])


@pytest.mark.parametrize(
    "text",
    [
        "no configuration fits in 1.5e+03 J",
        "Raise compute.cache_mb, or make room",
        "task.name = 'folder'. Give the same",
    ],
)
def test_other_words_pass_as_they_are(text):
    assert redacted(text) == text
