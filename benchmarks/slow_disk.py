"""The time to first token of a short request, alone and behind a long restore from a slow disk."""

import argparse
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import report
from harness import models
from harness.strata import FaultyServer, count, settle, wait_until


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=25)
    parser.add_argument("--out", type=Path, default=Path("results"))
    options = parser.parse_args()
    times: dict[str, list[float]] = {"idle server": [], "behind a restore": []}
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch, ThreadPoolExecutor(1) as pool:
        model, document = models.llama(Path(scratch, "model")), models.prompt(3969)
        # Steps too small to time a prefill by, or Strata would recompute and spare the disk.
        args = ["--max-num-batched-tokens", 192]
        with FaultyServer(model, Path(scratch, "kv"), args, dram_size=0) as server:
            server.complete(document, 1)
            settle(server)
            for _ in range(options.repeats):
                server.reset_gpu_cache()
                server.fault("hung")  # until the short request has been answered
                server.complete(models.prompt(40, 1), 1)
                times["idle server"].append(server.complete(models.prompt(40, 2), 1).ttft_s)
                restore = pool.submit(server.complete, document, 1)
                wait_until(lambda: count(server, "queue_depth", queue="loads"))
                times["behind a restore"].append(server.complete(models.prompt(40, 3), 1).ttft_s)
                server.fault("")
                assert restore.result().cached_tokens == len(document) - 1
    idle = statistics.median(times["idle server"])
    rows = [
        {
            "case": case,
            "median_ttft_ms": median * 1e3,
            "percent_of_idle": round(100 * median / idle),
        }
        for case, values in times.items()
        for median in [statistics.median(values)]
    ]
    report.write("slow-disk", rows, options.out, [report.Plot("case", "median_ttft_ms")])


if __name__ == "__main__":
    main()
