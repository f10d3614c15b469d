"""Times every feature through HTTP, the client, the CLI and the dashboard, on a usual input and one ten times as large.

./run python -m bench.interfaces [--only GROUP ...]

Each cell is the median milliseconds for the usual input and for the large one. Progress goes to standard error.
"""

import argparse
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

from bench.interfaces.api_only import ApiOnly
from bench.interfaces.reads import overviews, reads, waits
from bench.interfaces.renders import renders
from bench.interfaces.writes import batches, changes, transfers
from tests.support.harness import Servers, Site
from tests.support.visitor import signed_in

INTERFACES = {"http": "HTTP", "client": "Client", "cli": "CLI", "dashboard": "Dashboard"}
MOST_SAMPLES, CELL_SECONDS = 21, 0.4
GROUPS = {group.__name__: group for group in (renders, reads, overviews, waits, changes, transfers, batches)}


def chosen(api_only, names):
    """A group sets its stage as it is iterated."""
    if "renders" in names:
        yield from renders(api_only)
    api_only.fill()
    for name, group in GROUPS.items():
        if name in names and group is not renders:
            yield from group(api_only)


def median_ms(feature, way):
    """Of as many runs as fit in a cell's time, and at least one."""
    samples, deadline = [], time.monotonic() + CELL_SECONDS
    while not samples or (len(samples) < MOST_SAMPLES and time.monotonic() < deadline):
        samples.append(feature.clock(way, feature.before()))
    return 1000 * statistics.median(samples)


def measure(servers, scale, only):
    with Site(servers) as site:
        site.start("api", "keeper")
        with signed_in(site) as visitor:
            for feature in chosen(ApiOnly(site, visitor, scale), only):
                times = {name: median_ms(feature, way) for name in INTERFACES if (way := getattr(feature, name))}
                print(f"{scale:2}x {feature.name}:", *map(figure, times.values()), file=sys.stderr)
                yield feature, times


def figure(ms):
    return f"{ms:.1f}" if ms < 10 else f"{round(ms, 3 - len(str(int(ms)))):,.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS)
    only = parser.parse_args().only
    warnings.filterwarnings("ignore", "The Sora API")
    with tempfile.TemporaryDirectory() as scratch, Servers(Path(scratch)) as servers:
        usual, large = (list(measure(servers, scale, only)) for scale in (1, 10))
    print("| Milliseconds | Input |", " | ".join(INTERFACES.values()), "|")
    print("|---" * (2 + len(INTERFACES)) + "|")
    for (feature, few), (larger, many) in zip(usual, large, strict=True):
        cells = [f"{figure(few[name])} → {figure(many[name])}" if name in few else "" for name in INTERFACES]
        print(f"| {feature.name} | {feature.size:,} → {larger.size:,} {feature.unit} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
