"""The one place where records that an earlier release stored are brought up to date.

A field that has only been added needs nothing here, since it has a default. Each step works on plain data as it is
loaded, and leaves a newer record as it is. So an old store, or its backup, opens without being written to.
Release 0.2.0's key `waits` is no longer read, since no step waits for a class.
"""

from collections.abc import Callable
from typing import Any

from sunfed.protocol import codes

Plain = dict[str, Any]

# Format 1 told these apart by their sentences.
_SENTENCES = {"task.data cannot be read": codes.NO_DATA, "paused after repeated failures": codes.PAUSED}
_OUTCOMES = {"no update came before the deadline": "late", "the trial is stopped": "stopped"}


def migrate(key: str, record: Plain) -> Plain:
    """Return the record that is stored under `key` as this release would have written it."""
    if step := _STEPS.get(key.partition("/")[0]):
        step(record)
    return record


def _add_code(record: Plain | None, sentence_field: str, code_field: str) -> None:
    if record and code_field not in record:
        sentence = record.get(sentence_field, "")
        record[code_field] = next((code for start, code in _SENTENCES.items() if sentence.startswith(start)), "")


def _local_state(record: Plain) -> None:
    _add_code(record, "problem", "problem_code")


def _node_report(record: Plain) -> None:
    _add_code(record.get("status"), "reason", "code")


def _outbox_cursor(record: Plain) -> None:
    _node_report(record)
    _add_code(record, "told", "told_code")


def _fleet_state(record: Plain) -> None:
    """The coordinator's, or a node's: both have this key."""
    record.pop("nominated_s", None)
    if (progress := record.get("progress")) and "total" in progress:
        for name in ("total", "best", "settled_samples"):
            del progress[name]
        if progress["backbone"] and progress["stage"] == "train":  # that fine-tuning was of another kind
            progress |= {
                "stage": "rest",
                "trained": progress["backbone"],
                "optimiser": None,
                "steps": 0,
                "tuned_samples": 0,
            }
    _invitation((record.get("duty") or {}).get("invitation"))


def _invitation(record: Plain | None) -> None:
    if record:
        record.pop("overhead_j", None)


def _member(record: Plain) -> None:
    if record.pop("wakings", None) is not None:
        record["steps"] = record["times"]
    _invitation((record.get("seat") or {}).get("invitation"))
    if (participation := record.get("seat")) and "outcome" not in participation:
        refusal = participation["refusal"]
        failure = _OUTCOMES.get(refusal, "refused" if refusal else "open")
        participation["outcome"] = "stored" if participation.pop("stored") else failure


_STEPS: dict[str, Callable[[Plain], None]] = {
    "knowledge": _local_state,
    "state": _fleet_state,
    "heard": _node_report,
    "journal": _outbox_cursor,
    "member": _member,
}
