"""Runs the `farm` command in this process, which saves starting Python for each."""

import json

from click.testing import CliRunner

from farm.cli import farm


def run(site, *arguments, code=0, input=None, **env):
    """With no site, there is no farm."""
    joining = site.env | {"FARM_URL": site.url, "FARM_API_KEY": site.key} if site else {}
    done = CliRunner().invoke(
        farm, list(map(str, arguments)), input, joining | env, catch_exceptions=False, prog_name="farm"
    )
    assert code in (None, done.exit_code), done.output
    return done


def said(site, *arguments, **options):
    return json.loads(run(site, *arguments, "--json", **options).stdout)
