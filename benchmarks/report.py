"""The size and time of a long run's report: python -m benchmarks.report"""

import argparse
import tempfile
import time
from pathlib import Path

import gradvitals as gv
from benchmarks.synthetic import write_run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--tensors", type=int, default=1000)
    parser.add_argument("--keep", type=Path, help="a folder for the run and the report, to reuse")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.keep or Path(scratch)) / f"{args.steps}x{args.tensors}"
        if not folder.exists():
            print(f"Writing {args.steps:,} steps of {args.tensors:,} tensors...", flush=True)
            write_run(folder, args.steps, args.tensors)
        wall, cpu = time.perf_counter(), time.process_time()
        path = gv.report(folder, folder.with_suffix(".html"))
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        print(f"run:    {(folder / 'run.db').stat().st_size / 1e6:8.1f} MB")
        print(f"report: {path.stat().st_size / 1e6:8.1f} MB (target: at most 10)")
        print(f"time:   {wall:8.1f} s, of which {cpu:.1f} s on the CPU (target: at most 30)")


if __name__ == "__main__":
    main()
