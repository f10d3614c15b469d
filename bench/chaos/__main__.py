"""Renders the same jobs through the same faults twice: alone, and beside an account that sends bad jobs.

./run python -m bench.chaos --jobs 1000 --seed 1

It exits with 1 if a good job came to harm, or if the bad account made their median wait too long.
"""

import os
import tempfile
import time
from pathlib import Path

from bench import command_line
from bench.chaos.run import run
from bench.chaos.schedule import make_schedule

MOST_SLOWDOWN = 1.5


def parse_arguments():
    parser = command_line.parser(__doc__)
    parser.add_argument("--jobs", type=int, default=1000, help="good jobs in each run")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--rate", type=float, default=2, help="good jobs a second; keep it well below capacity")
    parser.add_argument("--rounds", type=int, default=2, help="how many times each fault happens")
    parser.add_argument(
        "--long-videos",
        action="store_true",
        help="the bad account also renders an hour of video, again and again. That is valid work with a fair\n"
        "share, and on a CPU it slows every process, so the wait is then printed but not judged",
    )
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the logs and data")
    return parser.parse_args()


def run_and_print(folder, schedule, *, with_bad_account, long_videos=False):
    title = "with the bad account" if with_bad_account else "without the bad account"
    print(f"\nThe run {title}", flush=True)
    report = run(folder / title.replace(" ", "-"), schedule, with_bad_account=with_bad_account, long_videos=long_videos)
    print(report.describe(), flush=True)
    return report


def main():
    arguments = parse_arguments()
    schedule = make_schedule(
        arguments.seed, jobs=arguments.jobs, seconds=arguments.jobs / arguments.rate, rounds=arguments.rounds
    )
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        alone = run_and_print(folder, schedule, with_bad_account=False)
        beside = run_and_print(folder, schedule, with_bad_account=True, long_videos=arguments.long_videos)
    slowdown = beside.until_result.median / alone.until_result.median
    start_slowdown = beside.until_start.median / alone.until_start.median
    print(f"\nMedian wait for the result: {slowdown:.2f} times as long with the bad account (at most {MOST_SLOWDOWN})")
    print(f"Median wait for the start: {start_slowdown:.2f} times as long")
    print(f"{time.monotonic() - started:.0f} s on {os.cpu_count()} cores")
    is_damaged = any(alone.damage.values()) or any(beside.damage.values())
    is_too_slow = slowdown > MOST_SLOWDOWN and not arguments.long_videos
    if is_damaged or is_too_slow:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
