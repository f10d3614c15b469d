"""The files in deploy/monitoring, under a real Prometheus that scrapes a real farm."""

import json
import math
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from farm.spec.job import FAILURE_CODES
from tests.support import debian, prometheus
from tests.support.harness import until

ROOT = Path(__file__).parents[2]
SHIPPED = ROOT / "deploy/monitoring"
RULES = yaml.safe_load((SHIPPED / "alerts.yml").read_text())["groups"][0]["rules"]


@pytest.fixture(scope="module")
def promtool():
    try:
        return prometheus.find("promtool")
    except debian.NotInstalled as error:
        pytest.skip(str(error))


@pytest.fixture
def scraper(farm, promtool, tmp_path):
    """A Prometheus with the shipped configuration, quickened. It scrapes the farm twice over, as if it had two APIs."""
    config = yaml.safe_load((SHIPPED / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    address = farm.url.removeprefix("http://")
    targets = [{"targets": [address], "labels": {"instance": instance}} for instance in ("a", "b")]
    config["scrape_configs"][0]["static_configs"] = targets
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    (tmp_path / "farm-key").write_text(farm.key)
    shutil.copy(SHIPPED / "alerts.yml", tmp_path)
    with prometheus.running(tmp_path / "prometheus.yml") as running:
        yield running


def dashboard_queries():
    """With Grafana's variables filled in."""
    for panel in json.loads((SHIPPED / "grafana.json").read_text())["panels"]:
        for target in panel["targets"]:
            yield target["expr"].replace("$model", ".*").replace("$__rate_interval", "5m")


@pytest.mark.slow
def test_each_alert_fires_when_it_should(promtool):
    cases = SHIPPED / "alerts.test.yml"
    done = subprocess.run([promtool, "test", "rules", cases], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    checks = [check for case in yaml.safe_load(cases.read_text())["tests"] for check in case["alert_rule_test"]]
    assert {check["alertname"] for check in checks if "exp_alerts" in check} == {rule["alert"] for rule in RULES}


def test_every_query_gives_data_from_a_real_farm(farm, scraper, promtool):
    farm.client.generate("red", num_inference_steps=1)
    until(lambda: len(scraper.values("farm_job_render_seconds_count{model='demo'}")) == 2)
    assert farm.client.wait(farm.client.submit("red", inputs={"image": b"\x89PNG\r\n\x1a\n" + bytes(99)})).error
    farm.client.generate("red", num_inference_steps=1)

    def without_data():
        return [query for query in dashboard_queries() if all(map(math.isnan, scraper.values(query)))]

    until(lambda: not without_data(), every=0.25)
    [workers_query] = [query for query in dashboard_queries() if query.startswith("max(sum without (state)")]
    assert scraper.values(workers_query) == [1]
    for rule in RULES:
        assert scraper.values(rule["expr"]) == [], rule["alert"]
        for selector in re.findall(r"\b(?:farm_\w+|up)\b(?:{[^}]*})?", rule["expr"]):
            assert scraper.values(selector), selector
    assert len(scraper.get("rules")["groups"][0]["rules"]) == len(RULES)
    subprocess.run([promtool, "check", "metrics"], input=farm.http.get("/metrics").content, check=True)
    until(lambda: not farm.sql("SELECT FROM endings"))  # the keeper folds them


def test_each_documented_failure_has_a_series_before_it_first_happens():
    section = (ROOT / "docs/guarantees.md").read_text().partition("| `error.code` |")[2].partition("\n\n")[0]
    codes = {code for row in section.splitlines()[1:] for code in re.findall(r"`(\w+)`", row.split("|")[1])}
    assert codes == set(FAILURE_CODES)
