"""`farm models check`"""

from PIL import Image

from farm.cli import check, contact_sheet
from tests.support.command import run, said

BRIEF = ["--set", "num_inference_steps=2"]


def test_it_times_each_quality_and_draws_a_row_for_each(farm, tmp_path):
    sheet = tmp_path / "sheet.png"
    report = said(farm, "models", "check", "demo", *BRIEF, "-o", sheet)
    assert [trial["quality"] for trial in report["trials"]] == ["exact", "lossless", "fast"]
    assert all(trial["seconds"] > 0 and trial["peak_memory_mb"] > 0 for trial in report["trials"])
    assert report["trials"][1]["psnr_db"] > 40
    assert report["worker"]["device"] == "cpu"
    assert {"diffusion-farm", "torch", "diffusers"} <= report["versions"].keys()
    assert report["contact_sheet"] == str(sheet)
    width, height = Image.open(sheet).size
    assert (width // contact_sheet.FRAME_BOX[0], height // contact_sheet.FRAME_BOX[1]) == (contact_sheet.FRAMES, 3)


def test_a_model_that_never_starts_is_reported_with_the_reason(api_only, monkeypatch, tmp_path):
    monkeypatch.setattr(check, "PATIENCE_SECONDS", 0)
    printed = run(api_only, "models", "check", "demo", "-o", tmp_path / "sheet.png", code=1).stdout
    assert "At exact: It never started. No worker is running." in printed
    assert "Contact sheet" not in printed
    assert api_only.sql("SELECT status FROM jobs") == [{"status": "canceled"}]


def test_pictures_share_one_row(tmp_path):
    for colour in ("red", "blue"):
        Image.new("RGB", (64, 32), colour).save(tmp_path / f"{colour}.png")
    contact_sheet.save({colour: tmp_path / f"{colour}.png" for colour in ("red", "blue")}, tmp_path / "sheet.png")
    sheet = Image.open(tmp_path / "sheet.png")
    middle = sheet.height // 2
    assert sheet.getpixel((sheet.width // 4, middle)) == (255, 0, 0)
    assert sheet.getpixel((sheet.width * 3 // 4, middle)) == (0, 0, 255)
