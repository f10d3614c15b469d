"""`farm models compare`"""

from contextlib import nullcontext

from farm.cli import connect
from tests.support.command import said


def test_it_sets_the_step_cache_beside_fewer_steps(farm, tmp_path, monkeypatch):
    def start(folder, port, workers):
        assert workers, "with no farm up, it would wait for ever"
        return nullcontext({"FARM_URL": farm.url, "FARM_API_KEY": farm.key})

    monkeypatch.setattr(connect, "running_locally", start)
    asked = ["demo", "a red circle moving left", "--seeds", 1, "--compute-share", 0.5, "-o", tmp_path]
    whole, uncached, cached, fewer = said(None, "models", "compare", *asked, FARM_DIR=str(tmp_path / "farm"))
    assert [(way["steps"], way["computed_calls"]) for way in (whole, cached, fewer)] == [(12, 24), (12, 12), (6, 12)]
    assert uncached["psnr_db"] is None, "a CPU has no FP8"
    assert 25 < min(cached["psnr_db"], fewer["psnr_db"]) < 70
    assert len(list(tmp_path.glob("*.zip"))) == 4
