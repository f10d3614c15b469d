"""Verdicts are stored for the fleet, last as long as the weights and options that they judge, and are shown."""

from contextlib import closing

import pytest

from farm.models import presets
from farm.server.db import Database
from farm.server.models import registry, verdicts
from farm.spec.errors import NotFound
from farm.spec.verdicts import Check, Verdict
from farm_worker.supervisor import shared_verdicts
from tests.support.command import run
from tests.support.harness import parse_env
from tests.support.relay import Relay
from tests.support.visitor import signed_in

CHECKS = [
    Check(speed_up="compiled", error=0.00123, tolerance=0.02, kept=True),
    Check(speed_up="fp8_linear", error=0.031, tolerance=0.1, kept=True, blocks=["blocks.7"]),
    Check(speed_up="half_vae", error=None, tolerance=0.02, kept=False, reason="It gave <NaN>."),
]


def verdict(key, revision="first", seconds=1):
    machine = {"gpu": "NVIDIA L4", "libraries": "torch 2.11"}
    return Verdict(
        revision=revision, part="transformer", quality="fast", key=key, checks=CHECKS, seconds=seconds, **machine
    )


def publish_card(db, config, revision):
    with db.begin() as tx:
        registry.publish_card(tx, config, presets.demo_card().model_copy(update={"revision": revision}))


@pytest.fixture
def config(api_only):
    api_only.add_model("judged", "owner/judged")
    with api_only.db.begin() as tx:
        added = registry.get(tx, "judged")
    publish_card(api_only.db, added, "first")
    yield added
    api_only.http.delete("/v1/models/judged")


def test_an_invited_worker_stores_replaces_and_outdates_verdicts(api_only, config):
    invite = api_only.client.invite("studio")
    with closing(Database(parse_env(invite.env)["FARM_DATABASE_URL"])) as db:
        for each in (verdict("a"), verdict("b"), verdict("a", seconds=2)):
            shared_verdicts.publish(db, config, each)
        publish_card(db, config, "first")
        assert shared_verdicts.fetch(db, config) == (verdict("b"), verdict("a", seconds=2))
        publish_card(db, config, "second")
        shared_verdicts.publish(db, config, verdict("late"))
        assert shared_verdicts.fetch(db, config) == ()
    api_only.client.revoke_invite(invite.id)


@pytest.mark.parametrize("change", ["reload", "remove", "replace"])
def test_they_go_when_the_model_changes_and_a_late_one_is_dropped(api_only, config, change):
    shared_verdicts.publish(api_only.db, config, verdict("a"))
    if change == "replace":
        api_only.add_model("judged", "owner/judged", dtype="float16")
    else:
        run(api_only, "models", change, "judged")
    shared_verdicts.publish(api_only.db, config, verdict("late"))
    assert shared_verdicts.fetch(api_only.db, config) == ()


def test_only_the_newest_are_kept(api_only, config, monkeypatch):
    monkeypatch.setattr(verdicts, "MOST_VERDICTS", 2)
    for key in "abc":
        shared_verdicts.publish(api_only.db, config, verdict(key))
    assert [each.key for each in api_only.client.model("judged").verdicts] == ["b", "c"]


def test_an_outage_only_loses_them(api_only, config):
    with Relay(api_only.env["FARM_DATABASE_URL"]) as relay, closing(Database(relay.url)) as db:
        relay.refuse()
        shared_verdicts.publish(db, config, verdict("lost"))
        assert shared_verdicts.fetch(db, config) == ()
        relay.recover()
        shared_verdicts.publish(db, config, verdict("a"))
        assert shared_verdicts.fetch(db, config) == (verdict("a"),)


def test_the_command_and_the_dashboard_show_each_error_and_why_one_was_dropped(api_only, config):
    assert "No speed-up has been verified" in run(api_only, "models", "show", "judged").stdout
    for key in ("with one LoRA", "with another"):
        shared_verdicts.publish(api_only.db, config, verdict(key))
    lines = [" ".join(line.split()) for line in run(api_only, "models", "show", "judged").stdout.splitlines()]
    assert lines[-6:-1] == [
        "Speed-ups against the stock model, on NVIDIA L4 with torch 2.11:",
        "QUALITY PART SPEED-UP ERROR TOLERANCE VERDICT",
        "fast transformer Compiled blocks 0.12% 2% Kept",
        "fast transformer FP8 linear layers 3.1% 10% Kept, except in blocks.7",
        "fast transformer Half-precision VAE failed 2% Dropped. It gave <NaN>.",
    ]
    with signed_in(api_only) as visitor:
        assert 'href="models/judged"' in visitor.get("/models").text
        html = visitor.get("/models/judged").text
        assert visitor.get("/models/judge").status_code == 404
    for words in ("NVIDIA L4", "0.12% off; 2% is allowed", "except in blocks.7", "It gave &lt;NaN&gt;."):
        assert html.count(words) == 1
    with pytest.raises(NotFound, match="judged"):
        api_only.client.model("judge")
