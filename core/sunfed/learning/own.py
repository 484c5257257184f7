"""The public name of `OwnTask`."""

from sunfed.data.custom_task import OwnTask

__all__ = ["OwnTask"]
