"""Which workers `farm worker --gpus` starts again, with shells that exit at once in their place."""

import subprocess

from farm_worker import multi_gpu

CRASHED = 9


def test_each_worker_is_watched_when_a_gpu_is_named_twice(monkeypatch):
    statuses = [CRASHED, multi_gpu.GAVE_UP, multi_gpu.GAVE_UP]
    popen = subprocess.Popen
    monkeypatch.setattr(multi_gpu.signal, "signal", lambda *_: None)
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: popen(["sh", "-c", f"exit {statuses.pop(0)}"]))
    assert multi_gpu.run("0,0") == 1
    assert statuses == []
