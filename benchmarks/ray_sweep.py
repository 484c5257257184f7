"""One sweep on this machine, then on two Ray nodes of which one is killed midway. The results must be the same.

python benchmarks/ray_sweep.py

It needs the `ray` extra and Linux: the cluster lives in a network namespace that has only loopback.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

from peers import harness

from sunfed_emulator.compare.comparison import compare
from sunfed_emulator.compare.plan import Request
from sunfed_emulator.compare.tally import Status

SETTINGS = {"rounds": 10, "fleet": {"nodes": 30}}
REQUEST = Request("smart-city", ["eca-fl", "my_selector:take_turns"], 2, SETTINGS, {"task.dirichlet": [0.1, 1]})


def main() -> None:
    harness.seal_this_script()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["RAY_TMPDIR"] = scratch
        import ray
        from ray.cluster_utils import Cluster

        small = {"num_cpus": 1, "object_store_memory": 100 << 20}
        cluster = Cluster(initialize_head=True, head_node_args=small | {"include_dashboard": False})
        second, lost_at = cluster.add_node(**small), []
        # Added only now, so that the nodes have the plug-in only if it is sent to them.
        sys.path.append(str(Path(__file__).absolute().parent.parent / "examples"))

        def kill_when_busy(status: Status) -> None:
            if not lost_at and status.ended >= 3 and not ray.available_resources().get("CPU"):
                cluster.remove_node(second, allow_graceful=False)
                lost_at.append(status.ended)

        began_s = time.perf_counter()
        there = compare(REQUEST, Path(scratch, "there"), ray=cluster.address, show=kill_when_busy)
        took_s = time.perf_counter() - began_s
        cluster.shutdown()
        here = compare(REQUEST, Path(scratch, "here"))
        models = sum((there.folder / row["folder"] / "model.safetensors").exists() for row in there.runs)
    # A summary holds the fingerprint of the run's model.
    summaries = [
        [result.summary | {"cpu_s": 0, "wall_s": 0} for group in comparison.groups for result in group.results]
        for comparison in (here, there)
    ]
    same = sum(ours == theirs for ours, theirs in zip(*summaries, strict=False))
    print(f"A busy node was killed after {lost_at[0]} runs." if lost_at else "No node was killed.", *there.failures)
    print(f"{models} of {len(there.runs)} runs came back in {took_s:.0f} s; {same} equal those of this machine.")
    sys.exit(not (lost_at and same == models == len(here.runs)))


if __name__ == "__main__":
    main()
