"""Stops an emulated run as Ctrl-C would."""

from sunfed_emulator.fleet import simulation


def interrupt_at(monkeypatch, number):
    """Return a progress callback that interrupts the run once this round is saved."""
    monkeypatch.setattr(simulation, "SAVE_EVERY_S", -1)
    monkeypatch.setattr(simulation, "PROGRESS_EVERY_S", -1)

    def progress(_share, latest):
        if latest and latest.number >= number:
            raise KeyboardInterrupt

    return progress
