"""Splits one call of Wan between real processes: how far it is from the unsplit call, and how much quicker.

./run python -m bench.speed.sequence [--ranks 2 4] [--model 1.3b] [--qualities lossless fast] [--faults]

Each rank takes a GPU of its own. With too few, they all share the first: NCCL then runs over loopback, which
tests results and never speed. With no GPU, ranks are CPU processes of one thread, on a small model.
"""

import multiprocessing
import os
import signal
import statistics
import tempfile
import time
from pathlib import Path

import torch

from bench import command_line, timing
from bench.speed import ranks
from bench.speed.call_timing import DEVICE, seconds_of_call
from farm_worker.speed.distance import relative_l2
from farm_worker.speed.regions import configure_compiler
from farm_worker.speed.sequence.errors import SplitFailed
from farm_worker.speed.sequence.group import Group
from farm_worker.speed.sequence.launcher import Split
from farm_worker.speed.sparse import check

ON_A_GPU = DEVICE.type == "cuda"
LATENT_SIDES = {"1.3b": (21, 60, 104), "5b": (21, 44, 80), "14b": (21, 60, 104)}
CPU_MODEL = {"num_attention_heads": 4, "attention_head_dim": 64, "ffn_dim": 1024, "num_layers": 4, "text_dim": 64}
CPU_LATENT_SIDES = (5, 32, 32)
WAITING_SECONDS = 600
"""For the other ranks to build their model, and for rank 0's unsplit calls."""
FAULT_PATIENCE_SECONDS = 3
TRADES_BEFORE_FAULT = 2


class Rank:
    def __init__(self, rank, options, folder):
        self._rank = rank
        self._options = options
        self._folder = folder
        model = ranks.build_wan(options.model, **({} if ON_A_GPU else CPU_MODEL))
        self._call = ranks.call_of(model, *(LATENT_SIDES[options.model] if ON_A_GPU else CPU_LATENT_SIDES))
        self._executor = ranks.executor_of(model)

    def compare(self, quality, size):
        """Unsplit and split calls take turns, so that both see the same machine."""
        recipe = ranks.recipe_of(quality, compiled=ON_A_GPU)
        group = self._form(f"{quality}-{size}", size)
        if self._rank == 1:  # the others find its code in the compiler's cache
            self._executor.rehearse_split(self._call, Split(recipe, size))
        self._executor.prepare(recipe)
        unsplit = []
        split = []
        launched = []
        for _ in range(self._options.calls):
            if self._rank == 0:
                unsplit.append(seconds_of_call(lambda: launched.append(self._run_unsplit())))
            group.share("The unsplit call has ended.")
            split.append(seconds_of_call(lambda: launched.append(self._run_split(recipe, group))))
        group.close()
        if self._rank:
            return
        wanted, found = launched[-2:]
        line = f"{quality}, {size} ranks: {relative_l2(found.output()[0], wanted.output()[0]):.4%} from unsplit"
        line += f", {group.sent_bytes / len(split) / 1e6:.0f} MB sent by rank 0"
        if found.attention:
            line += f", attention's density {found.attention.density.value} against {wanted.attention.density.value}"
        if self._options.has_own_devices:
            one, many = (statistics.median(seconds[1:]) for seconds in (unsplit, split))
            line += f", {many:.3f} s against {one:.3f} s ({one / many:.2f}x)"
        timing.say(line)

    def lose_a_rank(self, size, fault):
        """The last rank gets a signal once the others have begun a trade with it."""
        recipe = ranks.recipe_of(self._options.qualities[0], compiled=ON_A_GPU)
        self._executor.prepare(recipe)
        wanted = self._run_unsplit().output()[0] if self._rank == 0 else None
        group = self._form(fault.name, size)
        group.patience = FAULT_PATIENCE_SECONDS
        victim = group.share(os.getpid())[-1]
        if self._rank == size - 1:
            _signal_inside_a_trade(group, fault)
        started = time.monotonic()
        try:
            self._run_split(recipe, group)
        except SplitFailed as failure:
            if self._rank:
                return
            seconds = time.monotonic() - started
            again = relative_l2(self._run_unsplit().output()[0], wanted)
            timing.say(f"{fault.name}: {seconds:.1f} s to an error; its own call is {again:.4%} off. {failure.cause}")
            if fault == signal.SIGSTOP:
                os.kill(victim, signal.SIGCONT)
        else:
            raise AssertionError("The call outlived a rank.")

    def _form(self, name, size):
        return Group(self._folder / name, self._rank, size, DEVICE, WAITING_SECONDS)

    def _run_unsplit(self):
        return self._executor.launch(self._call, replayable=False)

    def _run_split(self, recipe, group):
        return self._executor.launch_split(self._call, Split(recipe, group.size), group)


def _signal_inside_a_trade(group, fault):
    trade = group.trade
    made = []

    def trade_or_fault(trades):
        if len(made) == TRADES_BEFORE_FAULT:
            signal.raise_signal(fault)
        made.append(trade(trades))

    group.trade = trade_or_fault


def run_rank(rank, options, folder):
    torch.set_num_threads(1)
    configure_compiler(lambda compiling: None)
    if options.sparse_bound:
        check.BOUND = options.sparse_bound
    own = Rank(rank, options, folder)
    for quality in options.qualities:
        for size in options.ranks:
            if rank < size:
                own.compare(quality, size)
    if options.faults:
        for fault in (signal.SIGSTOP, signal.SIGKILL):
            own.lose_a_rank(max(options.ranks), fault)


def read_options():
    parser = command_line.parser(__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4] if ON_A_GPU else [2])
    parser.add_argument("--model", choices=LATENT_SIDES, default="1.3b")
    parser.add_argument("--qualities", nargs="+", choices=["lossless", "fast"], default=["lossless"])
    parser.add_argument("--calls", type=int, default=7, help="of each kind; the first isn't timed")
    parser.add_argument("--faults", action="store_true", help="then freeze a rank inside a call, and kill one")
    parser.add_argument("--sparse-bound", type=float, help="a head's allowed error; random weights need about 1")
    options = parser.parse_args()
    options.has_own_devices = not ON_A_GPU or torch.cuda.device_count() >= max(options.ranks)
    return options


def main():
    options = read_options()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else [str(number) for number in range(torch.cuda.device_count())]
    processes = []
    with tempfile.TemporaryDirectory() as folder:
        for rank in range(max(options.ranks)):
            if not options.has_own_devices:
                os.environ["NCCL_HOSTID"] = f"rank-{rank}"  # NCCL refuses two ranks of one host on one GPU
            elif ON_A_GPU:
                os.environ["CUDA_VISIBLE_DEVICES"] = gpus[rank]
            process = multiprocessing.get_context("spawn").Process(target=run_rank, args=(rank, options, Path(folder)))
            process.start()
            processes.append(process)
        processes[0].join()
        for process in processes[1:]:
            process.kill()
            process.join()
    raise SystemExit(processes[0].exitcode)


if __name__ == "__main__":
    main()
