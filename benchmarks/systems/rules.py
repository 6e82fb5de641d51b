"""One robust rule over the update files in a folder: `python rules.py SIDE RULE FOLDER`.

It prints seconds and peak MB, and saves the result. Flower's updates are in memory before its clock
starts, as in its server. Ours are read from the spool on the clock, as in the coordinator.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from safetensors.numpy import load_file, save_file

HOSTILE = 5
Run = Callable[[], dict[str, np.ndarray]]


def ours(rule: str, files: list[Path]) -> Run:
    from fededauth_coordinator.aggregation import aggregate
    from fededauth_coordinator.config import RoundSettings

    updates, like = [SimpleNamespace(file=file) for file in files], load_file(files[0])
    return lambda: aggregate(updates, like, RoundSettings(rule=rule, tolerate=HOSTILE), 0)


def flower(rule: str, files: list[Path]) -> Run:
    from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
    from flwr.serverapp.strategy import FedMedian, FedTrimmedAvg, Krum
    from flwr.supercore.task_identity import TaskIdentity

    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1

    def reply(file: Path) -> Message:
        arrays = ArrayRecord({name: Array(one) for name, one in sorted(load_file(file).items())})
        records = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})})
        return Message(records, reply_to=Message(RecordDict(), 2, "train"))

    replies = [*map(reply, files)]
    strategy = {
        "trimmed-mean": FedTrimmedAvg(beta=(HOSTILE + 0.5) / len(files)),
        "median": FedMedian(),
        "krum": Krum(num_malicious_nodes=HOSTILE),
    }[rule]
    return lambda: {n: one.numpy() for n, one in strategy.aggregate_train(1, replies)[0].items()}


def main() -> None:
    side, rule, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    run = {"ours": ours, "flower": flower}[side](rule, sorted(folder.glob("update-*")))
    started, result = time.monotonic(), run()
    seconds, peak = (
        time.monotonic() - started,
        Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0],
    )
    save_file(result, folder / side)
    print(json.dumps([seconds, int(peak) * 1024 / 1e6]))


if __name__ == "__main__":
    main()
