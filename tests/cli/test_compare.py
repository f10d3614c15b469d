"""`farm models compare`"""

from tests.support.command import said


def test_it_sets_the_step_cache_beside_fewer_steps(farm, tmp_path):
    asked = ["demo", "a red circle moving left", "--seeds", 1, "--compute-share", 0.5, "-o", tmp_path]
    whole, uncached, cached, fewer = said(farm, "models", "compare", *asked)
    assert [(way["steps"], way["computed_calls"]) for way in (whole, cached, fewer)] == [(12, 24), (12, 12), (6, 12)]
    assert uncached["psnr_db"] is None, "a CPU has no FP8"
    assert 25 < min(cached["psnr_db"], fewer["psnr_db"]) < 70
    assert len(list(tmp_path.glob("*.zip"))) == 4
