"""`farm doctor` finds each fault, and names its remedy."""

import json
import subprocess
import sys

import pytest

from farm.cli.checks import machine
from farm.cli.local.identity import free_port
from tests.support.command import run, said
from tests.support.harness import Receiver


def verdicts(findings):
    assert all(finding["remedy"] for finding in findings if finding["ok"] is False)
    return {finding["check"]: finding["ok"] for finding in findings}


def test_a_sound_farm_passes(farm):
    farm.client.generate("red", num_inference_steps=1)
    found = verdicts(said(farm, "doctor", "--no-gpu", code=None))
    del found["Workers"]  # other tests leave it unfit for their broken models
    assert found == dict.fromkeys(["API", "Downloads", "Database", "Redis", "Bucket", "Model demo"], True)
    assert verdicts(said(farm, "doctor", "--no-gpu", code=None, FARM_REDIS_URL="off"))["Redis"] is None


def test_each_wrong_setting_is_found_and_no_password_is_shown(api_only):
    nowhere = f"hunter2@127.0.0.1:{free_port()}"
    wrong = {"FARM_DATABASE_URL": f"postgresql://farm:{nowhere}/farm", "FARM_REDIS_URL": f"redis://:{nowhere}/0"}
    findings = said(api_only, "doctor", "--no-gpu", code=1, FARM_S3_BUCKET="absent", FARM_API_KEY="wrong", **wrong)
    assert verdicts(findings) == dict.fromkeys(["API", "Database", "Redis", "Bucket"], False) | {"Model demo": True}
    assert "hunter2" not in json.dumps(findings)


def test_a_checkup_that_crashes_is_a_finding(api_only, monkeypatch):
    line = json.dumps({"check": "Driver", "ok": True, "detail": "570", "remedy": None})
    monkeypatch.setattr(machine, "CHECKUP", [sys.executable, "-c", f"print('noise\\n' + {line!r}); exit('no libcuda')"])
    shown = [" ".join(line.split()) for line in run(api_only, "doctor", code=1).stdout.splitlines()]
    assert {"ok Driver 570", "FAIL GPU no libcuda", "FAIL Workers 0 of 0 take jobs."} <= set(shown)


def test_a_model_that_this_machine_cant_hold_is_found(api_only, tmp_path):
    api_only.add_model("cli-heavy", tmp_path, memory={"weights_gb": 1e6, "largest_part_gb": 1})
    *_, here, too_large = said(api_only, "doctor", "--no-gpu", "--model=cli-heavy", code=1)
    api_only.client.remove_model("cli-heavy")
    assert here["ok"]
    assert "GB of RAM" in too_large["remedy"]


@pytest.mark.slow
def test_a_gated_or_missing_model_is_told_from_one_that_can_be_fetched(api_only, tmp_path):
    def hub(handler):
        if "FLUX" in handler.path:
            return handler.reply(401, X_Error_Code="GatedRepo")
        if "Qwen" in handler.path:
            return handler.reply(404, X_Error_Code="RepoNotFound")
        return handler.reply(200, ETag="1", X_Repo_Commit="1")

    api_only.client.add_model("cli-gated", "owner/FLUX")
    api_only.client.add_model("cli-missing", "owner/Qwen")
    api_only.client.add_model("cli-huge", "owner/huge", download_gb=1e9)
    api_only.client.add_model("cli-small", "owner/small")
    names = ["cli-gated", "cli-missing", "cli-huge", "cli-small"]
    models = [f"--model={name}" for name in names]
    with Receiver(hub) as mock:
        mock._server.RequestHandlerClass.do_HEAD = mock._server.RequestHandlerClass.do_GET
        env = api_only.environment(HF_ENDPOINT=mock.url, HF_HOME=tmp_path, HF_TOKEN="", NO_PROXY="*", HF_HUB_OFFLINE=0)
        command = [sys.executable, "-m", "farm", "doctor", "--no-gpu", "--json", *models]
        gated, missing, huge, small = json.loads(subprocess.run(command, env=env, capture_output=True).stdout)[-4:]
    for name in names:
        api_only.client.remove_model(name)
    assert [finding["ok"] for finding in (gated, missing, huge, small)] == [False, False, False, True]
    assert "gated" in gated["detail"]
    assert "doesn't show" in missing["detail"]
    assert "HF_HOME" in huge["remedy"]
