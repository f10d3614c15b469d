"""Several engines of one host, all in this process: an owner that the test turns, and helpers on threads."""

import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from farm_worker.protocol import Help, HelpEnded, HelpWanted, StopHelping
from tests.support.engine_harness import EngineHarness
from tests.support.harness import until


class HelperEngine:
    def __init__(self, name, harness):
        self.name = name
        self.harness = harness
        self._thread = ThreadPoolExecutor(1, name)
        self._turns = None
        self._is_wanted = threading.Event()

    def obey(self, command):
        """Give it a command between two of its turns."""
        self._stop_turns()
        self.harness.engine.obey(command)
        self._start_turns()

    @contextmanager
    def frozen(self):
        self._stop_turns()
        yield
        self._start_turns()

    def wait_for_ending(self):
        until(lambda: not self.harness.engine.helper_loop.is_helping, every=0.002)
        self._stop_turns()  # its last turn may not have reported the ending yet
        return [report for report in self.harness.reports if isinstance(report, HelpEnded)][-1]

    def close(self):
        self.obey(StopHelping())
        self._stop_turns()
        self._thread.shutdown()

    def _start_turns(self):
        self._is_wanted.clear()
        self._turns = self._thread.submit(self._take_turns)

    def _stop_turns(self):
        self._is_wanted.set()
        if self._turns:
            self._turns.result()

    def _take_turns(self):
        engine = self.harness.engine
        while engine.helper_loop.is_helping and not self._is_wanted.is_set():
            engine.turn()


class Host(ExitStack):
    """Every engine holds the same model, unless a test gives a helper another."""

    def __init__(self, source, scratch, split_seconds=0, **options):
        super().__init__()
        self._source = source
        self._scratch = scratch
        self._options = options
        self._helpers = 0
        # A socket's path is limited to about 100 bytes, which pytest's folders exceed.
        self.socket = Path(self.enter_context(tempfile.TemporaryDirectory())) / "owner.sock"
        self.owner = EngineHarness(
            source, scratch / "owner", socket=self.socket, split_seconds=split_seconds, **options
        )
        self.callback(self.owner.engine.shared_jobs.close)

    def add_helper(self, source=None):
        self._helpers += 1
        name = f"helper-{self._helpers}"
        helper = HelperEngine(name, EngineHarness(source or self._source, self._scratch / name, **self._options))
        self.callback(helper.close)
        return helper

    def start(self, *helpers, **request):
        """Start a job, and have the helpers join it as soon as it wants them."""
        take = self.owner.start(**request)
        if helpers:
            self.owner.run_until(lambda: self.wish(take).wanted >= len(helpers))
        for helper in helpers:
            self.join(helper, take)
        return take

    def offer(self, helper, take):
        helper.obey(Help(self.socket, take.start.attempt_id, "model", helper.name))

    def join(self, helper, take):
        joined = self.wish(take).joined
        self.offer(helper, take)
        until(lambda: self.wish(take).joined > joined, every=0.002)

    def wish(self, take):
        wishes = take.reports(HelpWanted)
        return wishes[-1] if wishes else HelpWanted(take.start.attempt_id, 0, 0, 0)

    def run_until_helped(self, take, helpers=1):
        self.owner.run_until(lambda: len(take.task.help.helpers) == helpers)


def count_calls(harness, monkeypatch):
    """A list that gains each call which that engine computes whole."""
    calls = []
    executor = harness.model.executor
    launch = executor.launch

    def counting(call, *, replayable):
        calls.append(call)
        return launch(call, replayable=replayable)

    monkeypatch.setattr(executor, "launch", counting)
    return calls
