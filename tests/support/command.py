"""Runs the `farm` command in this process, which saves starting Python for each."""

import json

from click.testing import CliRunner

from farm.cli import farm


def run(site, *arguments, code=0, input=None, **env):
    """Run a command against a site, or against no farm. It must exit with `code`, unless that is None."""
    if site:
        env = site.env | {"FARM_URL": site.url, "FARM_API_KEY": site.key} | env
    words = [str(argument) for argument in arguments]
    done = CliRunner().invoke(farm, words, input, env, catch_exceptions=False, prog_name="farm")
    assert code in (None, done.exit_code), done.output
    return done


def said(site, *arguments, **options):
    """Run a command with --json, and return what it printed."""
    return json.loads(run(site, *arguments, "--json", **options).stdout)
