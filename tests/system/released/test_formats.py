"""Holds the name of every record and field that is stored or sent to `formats.txt`, and the defaults of
those that are sent to `defaults.json`.

Before a release, run this file with Python. It adds the new records and fields, and never takes any away.
"""

import dataclasses
import importlib
import json
import pkgutil
from pathlib import Path
from typing import get_args, get_type_hints

import pytest
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from sunfed.protocol.messages import KINDS
from sunfed.records import Keyed
from sunfed_emulator.devices import build_devices
from sunfed_emulator.fleet.snapshot import Snapshot
from sunfed_emulator.scenario import load_scenario

PINS = Path(__file__).with_name("formats.txt")
DEFAULTS = PINS.with_name("defaults.json")
PARTS = ("hardware.Supply", "hardware.Battery", "hardware.Wire")  # in the order of the emulator's snapshot


def read_pins():
    lines = (line.split() for line in PINS.read_text().splitlines() if line and not line.startswith("#"))
    return {name.removesuffix(":"): words for name, *words in lines}


def name_of(kind):
    """A class may move between the modules of its folder."""
    return f"{kind.__module__.rpartition('.')[0]}.{kind.__name__}"


def find(name):
    folder = importlib.import_module(name.rpartition(".")[0])
    for module in pkgutil.iter_modules(folder.__path__, f"{folder.__name__}."):
        kind = getattr(importlib.import_module(module.name), name.rpartition(".")[2], None)
        if isinstance(kind, type) and name_of(kind) == name:
            return kind
    return None


def fields_of(kind):
    """Each field's annotation, and whether it has a default. Empty for what is no record."""
    if issubclass(kind, BaseModel):
        kind.model_rebuild()
        return {name: (field.annotation, not field.is_required()) for name, field in kind.model_fields.items()}
    if dataclasses.is_dataclass(kind):
        hints, none = get_type_hints(kind), (dataclasses.MISSING, dataclasses.MISSING)
        return {it.name: (hints[it.name], (it.default, it.default_factory) != none) for it in dataclasses.fields(kind)}
    if hasattr(kind, "_fields"):
        return {name: (get_type_hints(kind)[name], name in kind._field_defaults) for name in kind._fields}
    return {}


def words_of(kind):
    if (part := name_of(kind).removeprefix("sunfed_emulator.")) in PARTS:
        snapshot = Snapshot.of(build_devices(load_scenario("demo", ["days=1", "fleet.nodes=1"])), 0, 0)
        return [f"{name}?" for name in snapshot.devices[0][PARTS.index(part)]]
    words = [f"KEY={kind.KEY}"] if issubclass(kind, Keyed) else []
    if issubclass(kind, BaseModel) and (tag := kind.model_fields.get("kind")) and not tag.is_required():
        words.append(f"kind={tag.default}")
    return words + [f"{name}?" if optional else name for name, (_, optional) in fields_of(kind).items()]


@pytest.mark.parametrize(("name", "pinned"), read_pins().items(), ids=list(read_pins()))
def test_what_a_release_stored_or_sent_keeps_its_names(name, pinned):
    kind = find(name)
    assert kind, (
        f"{name} is stored or sent, and is gone. If it was only renamed or moved, and its KEY and fields are as they "
        f"were, change its name in {PINS.name}. If it was removed, first see that old data still opens."
    )
    words = words_of(kind)
    lost = [word for word in pinned if word not in words and f"{word}?" not in words]
    assert not lost, (
        f"{name} has lost {lost} (a ? marks a default), which earlier releases stored or sent. Put that back. "
        f"Or else migrate the old data, test that on the archives here, and then edit {PINS.name}."
    )
    required = [word for word in words if word not in pinned and not word.endswith("?") and "=" not in word]
    assert not required, f"Earlier releases stored or sent {name} without {required}. Give each new field a default."


def records_in(annotation):
    if isinstance(annotation, type) and not get_args(annotation) and fields_of(annotation):
        yield annotation
    for argument in get_args(annotation):
        yield from records_in(argument)


def sent_defaults():
    found, waiting = {}, [*KINDS.values()]
    while waiting:
        kind = waiting.pop()
        for name, (annotation, has_default) in fields_of(kind).items():
            waiting += records_in(annotation)
            if has_default and name != "kind":
                default = kind.model_fields[name].get_default(call_default_factory=True)
                found[f"{kind.__name__}.{name}"] = to_jsonable_python(default)
    return found


def test_the_defaults_of_what_is_sent_never_change():
    pinned, found = json.loads(DEFAULTS.read_text()), sent_defaults()
    assert {name: found.get(name, "gone") for name in pinned} == pinned, (
        "A field at its default is not sent, so two releases with different defaults would misread each other. "
        f"Change one only together with the protocol's version, and then edit {DEFAULTS.name}."
    )


def add_new_defaults():
    defaults = sent_defaults() | json.loads(DEFAULTS.read_text())
    lines = (f"  {json.dumps(name)}: {json.dumps(defaults[name])}" for name in sorted(defaults))
    DEFAULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def add_new_pins():
    pins, seen = read_pins(), set()
    waiting = [*map(find, pins), *KINDS.values(), *Keyed.__subclasses__()]
    while waiting:
        if (kind := waiting.pop()) not in seen:
            seen.add(kind)
            old = pins.get(name_of(kind), [])
            pins[name_of(kind)] = old + [word for word in words_of(kind) if not {word, word.rstrip("?")} & set(old)]
            waiting += [inner for annotation, _ in fields_of(kind).values() for inner in records_in(annotation)]
    heading = [line for line in PINS.read_text().splitlines() if line.startswith("#")]
    PINS.write_text("\n".join([*heading, *(f"{name}: {' '.join(pins[name])}" for name in sorted(pins))]) + "\n")


if __name__ == "__main__":
    add_new_pins()
    add_new_defaults()
