"""The Kubernetes manifests against the farm's own names, and one command for a machine's cards."""

import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import yaml

from farm.cli.commands import COMMANDS
from farm.cli.local.children import Program
from farm.models.presets import presets
from farm.server.models.registry import GPU_DEFAULT
from farm.server.settings import Settings
from tests.support.harness import Processes, until

FOLDER = Path(__file__).parents[2] / "deploy/kubernetes"


def manifests(kind):
    """The objects of one kind, by name."""
    files = yaml.safe_load((FOLDER / "kustomization.yaml").read_text())["resources"]
    found = [document for name in files for document in yaml.safe_load_all((FOLDER / name).read_text())]
    return {each["metadata"]["name"]: each for each in found if each["kind"] == kind}


def pod_specs():
    return {name: deployment["spec"]["template"]["spec"] for name, deployment in manifests("Deployment").items()}


def test_a_cluster_with_no_workers_yet_defaults_to_a_real_model_and_any_preset_fits_its_cache():
    pods = pod_specs()
    defaults, secret = pods["farm-api"]["containers"][0]["envFrom"]
    assert "secretRef" in secret
    assert manifests("ConfigMap")[defaults["configMapRef"]["name"]]["data"] == {"FARM_DEFAULT_MODEL": GPU_DEFAULT}
    [cache] = pods["farm-worker"]["volumes"]
    requested = cache["ephemeral"]["volumeClaimTemplate"]["spec"]["resources"]["requests"]["storage"]
    assert int(requested.removesuffix("Gi")) > max(preset.options.download_gb or 0 for preset in presets())


def test_the_manifests_name_real_commands_settings_routes_and_fields(api_only):
    pods = pod_specs()
    containers = [container for pod in pods.values() for container in pod.get("initContainers", []) + pod["containers"]]
    assert {container["command"][1] for container in containers} == {"migrate", "api", "keeper", "worker"}
    for container in containers:
        assert container["command"][1] in {command.name for command in COMMANDS}
        assert {
            variable["name"].removeprefix("FARM_").lower() for variable in container.get("env", [])
        } <= Settings.model_fields.keys()
    for probe in ("readinessProbe", "livenessProbe"):
        assert api_only.http.get(pods["farm-api"]["containers"][0][probe]["httpGet"]["path"]).is_success

    [scaler] = [each["spec"] for each in manifests("ScaledObject").values()]
    asked = scaler["triggers"][0]["metadata"]
    key = api_only.client.request("POST", "/v1/keys", json={"name": "autoscaler"})["key"]
    api_only.client.submit("red")
    reply = api_only.http.get(asked["url"].partition(":8700")[2], headers={"Authorization": f"Bearer {key}"})
    assert reply.json()[asked["valueLocation"]] == 1
    assert scaler["scaleTargetRef"]["name"] in pods


@pytest.mark.slow
def test_one_command_runs_a_worker_for_each_card_and_replaces_one_that_dies(api_only, tmp_path):
    command = [sys.executable, "-m", "farm", "worker", "--gpus", "0,1", "--models", "demo"]
    running = Processes(tmp_path)
    running.launch(Program("parent", command, options={"env": api_only.environment()}))
    parent = running.process("parent")

    def cards():
        with suppress(psutil.NoSuchProcess):
            found = {child.cmdline()[-1]: child for child in parent.children() if "farm_worker" in child.cmdline()}
            return found.keys() == {"0", "1"} and found

    try:
        first = until(cards)
        assert first["1"].environ()["FARM_MODELS"] == "demo"
        first["1"].kill()
        until(lambda: (now := cards()) and now["1"] != first["1"])
        second = cards()
        assert second["0"] == first["0"]
        parent.send_signal(signal.SIGTERM)
        assert parent.wait(30) == 0
        assert not any(worker.is_running() for worker in second.values())
    finally:
        running.kill("parent")
        running.children.close()
