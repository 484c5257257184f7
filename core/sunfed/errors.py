"""The faults that are not our own bugs."""


class InputError(Exception):
    """A user's file, key or value is wrong. The text names it and the remedy; commands exit with status 2."""


class PeerError(Exception):
    """Something received is malformed or past a limit. It is refused and logged, and the service goes on."""


class Restart(Exception):
    """A service's stored state no longer fits what it has in memory. The command starts again from the disk."""
