"""Times troupe and its peers in turn on the same work, and prints one table.

    pip install -r examples/requirements.txt
    python bench/compare.py
    python bench/compare.py --rows training memory --devices cuda:0,cuda:1

Each peer first tries its settings, and keeps the best. No time counts loading, planning or warming up, and
the answers must agree. The exit status is 1 if a row misses what it must reach.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "examples"))

from exports import make_parser
from peers import jobs, serving, training, waiting
from peers.setting import Setting
from peers.table import Row, print_table

ROWS: dict[str, Callable[[Setting], list[Row]]] = {
    "training": training.compare_speed,
    "gpt2": partial(serving.compare, serving.GPT2),
    "resnet50": partial(serving.compare, serving.RESNET50),
    "resnet50-singly": partial(serving.compare, serving.RESNET50_SINGLY),
    "int8": partial(serving.compare, serving.MINILM_INT8),
    "bf16": training.compare_autocast,
    "actions": training.compare_actions,
    "memory": training.compare_memory,
    "replicas": partial(training.compare_replicas, jobs.SHALLOW),
    "replicas-probe": partial(training.compare_replicas, jobs.PROBE),
    "waiting": waiting.compare,
}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--devices", default="cpu,cpu", help="all on the host, or all GPUs")
    parser.add_argument("--threads", type=int, default=1, help="of each host device")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.rounds < 1 or options.threads < 1:
        parser.error("--rounds and --threads are at least 1")

    setting = Setting(options.devices, options.threads, options.rounds, options.folder)
    start = time.perf_counter()
    peak = setting.peak_operations_per_second()
    rows = []
    for name in options.rows:
        print(f"[{time.perf_counter() - start:3.0f} s] {name}", file=sys.stderr)
        rows += ROWS[name](setting)
    # A processor that others share is sometimes slowed, but never hastened.
    peak = max(peak, setting.peak_operations_per_second())
    print(f"On {options.devices}, whose float32 peak is {peak / 1e9:.0f} GFLOP/s.", end=" ")
    print(f"Medians of {options.rounds} rounds, with their ranges.\n")
    print_table(rows, peak)
    sys.exit(0 if all(row.holds() for row in rows) else 1)


if __name__ == "__main__":
    main()
