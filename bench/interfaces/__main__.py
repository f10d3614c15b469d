"""Times every feature through HTTP, the client, the CLI and the dashboard, on a usual input and one ten times as large.

./run python -m bench.interfaces [--only GROUP ...]

Each cell is the median milliseconds for the usual input and for the large one. Progress goes to standard error.
"""

import sys
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

from bench import command_line
from bench.interfaces import history
from bench.interfaces.customers import customers
from bench.interfaces.feature import Feature
from bench.interfaces.interfaces import Interfaces
from bench.interfaces.reads import overviews, reads, waits
from bench.interfaces.renders import renders
from bench.interfaces.writes import batches, changes, transfers
from bench.timing import median_ms, sample
from tests.support.harness import Servers, Site
from tests.support.visitor import signed_in

COLUMNS = {"http": "HTTP", "client": "Client", "cli": "CLI", "dashboard": "Dashboard"}
GROUPS = {group.__name__: group for group in (renders, reads, overviews, waits, changes, transfers, batches, customers)}
MOST_SAMPLES = 21
CELL_SECONDS = 0.4


@dataclass(frozen=True)
class Row:
    feature: Feature
    milliseconds: dict[str, float]
    """For each interface that offers the feature."""


def features(farm, group_names):
    """A group prepares the farm as it is iterated. Renders come first, while the queue is empty."""
    if "renders" in group_names:
        yield from renders(farm)
    history.fill(farm)
    for name, group in GROUPS.items():
        if name in group_names and group is not renders:
            yield from group(farm)


def time_cell(feature, action):
    samples = sample(lambda: feature.timer(action, feature.prepare()), MOST_SAMPLES, within_seconds=CELL_SECONDS)
    return median_ms(samples)


def measure(servers, group_names, scale):
    rows = []
    with Site(servers) as site:
        site.start("api", "keeper")
        with signed_in(site) as visitor:
            for feature in features(Interfaces(site, visitor, scale), group_names):
                actions = {name: getattr(feature, name) for name in COLUMNS}
                times = {name: time_cell(feature, action) for name, action in actions.items() if action}
                print(f"{scale:2}x {feature.name}:", *map(figure, times.values()), file=sys.stderr)
                rows.append(Row(feature, times))
    return rows


def figure(milliseconds):
    """To a tenth below ten, and to at most three significant digits above."""
    if milliseconds < 10:
        return f"{milliseconds:.1f}"
    return f"{float(f'{milliseconds:.3g}'):,.0f}"


def cell(usual, large, interface):
    if interface not in usual.milliseconds:
        return ""
    return f"{figure(usual.milliseconds[interface])} → {figure(large.milliseconds[interface])}"


def print_table(usual_rows, large_rows):
    print("| Milliseconds | Input |", " | ".join(COLUMNS.values()), "|")
    print("|---" * (2 + len(COLUMNS)) + "|")
    for usual, large in zip(usual_rows, large_rows, strict=True):
        sizes = f"{usual.feature.size:,} → {large.feature.size:,} {usual.feature.unit}"
        cells = [cell(usual, large, interface) for interface in COLUMNS]
        print("|", " | ".join([usual.feature.name, sizes, *cells]), "|")


def main():
    parser = command_line.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS)
    group_names = parser.parse_args().only
    warnings.filterwarnings("ignore", "The Sora API")
    with tempfile.TemporaryDirectory() as scratch, Servers(Path(scratch)) as servers:
        usual_rows = measure(servers, group_names, scale=1)
        large_rows = measure(servers, group_names, scale=10)
    print_table(usual_rows, large_rows)


if __name__ == "__main__":
    main()
