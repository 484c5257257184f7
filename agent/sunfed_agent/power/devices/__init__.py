"""Battery monitors and charge controllers. `KINDS` lists them; a driver is imported only where it is configured."""

import importlib
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from sunfed_agent.power.devices.driver import Driver


class Kind(NamedTuple):
    driver: str  # MODULE.CLASS in this package
    roles: tuple[str, ...]
    options: tuple[str, ...] = ()


_SHUNT_ROLES, _SHUNT_OPTIONS = ("monitor", "panel"), ("address", "invert", "shunt_mohm")
KINDS = {
    "vedirect": Kind("vedirect.VeDirect", ("controller", "monitor")),
    "epever": Kind("epever.Epever", ("controller",), ("unit",)),
    "renogy": Kind("renogy.Renogy", ("controller",), ("unit",)),
    "ina219": Kind("ina.Ina219", _SHUNT_ROLES, _SHUNT_OPTIONS),
    "ina226": Kind("ina.Ina226", _SHUNT_ROLES, _SHUNT_OPTIONS),
    "ina228": Kind("ina.Ina228", _SHUNT_ROLES, _SHUNT_OPTIONS),
    "ina260": Kind("ina.Ina260", _SHUNT_ROLES, ("address", "invert")),
    "ina3221": Kind("ina.Ina3221", _SHUNT_ROLES, (*_SHUNT_OPTIONS, "channel")),
}
_WHOLE_NUMBERS = {
    "address": (range(0x40, 0x50), "0x40 to 0x4f"),
    "unit": (range(1, 256), "1 to 255"),
    "channel": (range(1, 4), "1, 2 or 3"),
}


class Device(NamedTuple):
    kind: str
    path: str
    address: int = 0x40
    unit: int = 1
    channel: int = 1
    shunt_mohm: float = 0.0
    invert: bool = False

    def __str__(self) -> str:
        return f"{self.kind}:{self.path}"

    def driver(self) -> "type[Driver]":
        module, name = KINDS[self.kind].driver.split(".")
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)


def parse_device(text: str) -> Device:
    """Read `KIND:PATH[,OPTION=VALUE]...`. Raises ValueError with the remedy."""
    head, *assignments = (part.strip() for part in text.split(","))
    kind, _, path = (part.strip() for part in head.partition(":"))
    kind = kind.lower()
    if kind not in KINDS or not path.startswith("/") or not path.isprintable():
        raise ValueError(f"write KIND:PATH, such as vedirect:/dev/ttyUSB0. The kinds are {', '.join(KINDS)}")
    allowed, options = KINDS[kind].options, {}
    for assignment in assignments:
        key, _, value = (part.strip() for part in assignment.partition("="))
        if key not in allowed or key in options:
            raise ValueError(f"remove {assignment!r}: {kind} takes {', '.join(allowed) or 'no options'}, once each")
        options[key] = _option(key, value.lower())
    device = Device(kind, path, **options)
    if "shunt_mohm" in allowed and not device.shunt_mohm:
        raise ValueError(f"add the shunt's resistance, such as {device},shunt_mohm=10 for one marked R010")
    if "address" in allowed and path.endswith("/i2c-1") and device.address == 0x40:
        raise ValueError("0x40 on bus 1 is the Jetson's own monitor. Use /dev/i2c-7 (pins 3 and 5), or another address")
    return device


def _option(key: str, text: str) -> Any:
    try:
        if key == "invert":
            wanted, valid = "true or false", text in ("true", "false")
            value: Any = text == "true"
        elif key == "shunt_mohm":
            wanted = "milliohms, from 0.05 to 1000"
            valid = 0.05 <= (value := float(text)) <= 1000
        else:
            choices, wanted = _WHOLE_NUMBERS[key]
            valid = (value := int(text, 0)) in choices
    except ValueError:
        valid = False
    if not valid:
        raise ValueError(f"{key} must be {wanted}")
    return value
