"""`sunfed profile`'s child process: reads a plan, and sends measurements."""

from sunfed.ipc.child import Parent
from sunfed.ipc.profile_messages import BenchPlan


def main() -> None:
    parent = Parent()
    from sunfed.learning.profiling import run_plan

    run_plan(BenchPlan.model_validate(next(parent.messages)), lambda measurement: parent.send(measurement.pack()))


if __name__ == "__main__":
    main()
