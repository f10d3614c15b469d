"""The manual is true: its marked examples run, and the commands and pages that it names exist."""

import inspect
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest

from farm import Client
from farm.cli.commands import COMMANDS

TOP = Path(__file__).parents[2]
PAGES = [TOP / "README.md", TOP / "CONTRIBUTING.md", *sorted(TOP.glob("docs/*.md"))]
FENCE = re.compile(r"^( *)```(\w*) *(.*)\n((?s:.*?))^\1```$", re.MULTILINE)
ROOT = click.Group(commands=COMMANDS)
RUNNERS = {"sh": ["bash", "-euo", "pipefail", "-c"], "python": [sys.executable, "-c"]}


def blocks(page):
    """The language, mark and text of each fenced block."""
    return [(kind, mark, inspect.cleandoc(f"\n{text}")) for _, kind, mark, text in FENCE.findall(page.read_text())]


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def has_examples(page):
    """Blocks marked `step=` don't count: they need servers of their own, and tests/scenarios runs them."""
    return any(mark and not mark.startswith("step=") for _, mark, _ in blocks(page))


@each_page(list(filter(has_examples, PAGES)))
def test_the_examples_run(farm, page, tmp_path):
    env = farm.environment(PATH=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    for kind, mark, text in blocks(page):
        if mark.startswith("file="):
            (tmp_path / mark.removeprefix("file=")).write_text(f"{text}\n")
        elif (kind, mark) == ("json", "run"):
            farm.client.generate(**json.loads(text))
        elif mark:
            assert mark == "run"
            done = subprocess.run([*RUNNERS[kind], text], cwd=tmp_path, env=env, capture_output=True, text=True)
            assert done.returncode == 0, f"{text}\n{done.stdout}\n{done.stderr}"
    for status in ("queued", "running"):  # the farm is shared
        for job in list(farm.client.jobs(status=status)):
            farm.client.cancel(job)


def options_of(command):
    names = {name for parameter in command.params for name in (*parameter.opts, *parameter.secondary_opts)}
    return names | {"--help", "--version"}


def unknown_words(line):
    """The subcommands and options, in what follows `farm` on a line, that the CLI doesn't have."""
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    command = ROOT
    for word in lexer:
        ends_the_command = set(word) <= set(lexer.punctuation_chars)
        if ends_the_command:
            return
        if option := re.match(r"\[?(--?[a-z][a-z0-9-]*)", word):
            if option[1] not in options_of(command):
                yield word
        elif isinstance(command, click.Group):
            if word in command.commands:
                command = command.commands[word]
                continue
            if re.fullmatch(r"[a-z-]+", word):  # Anything else stands for several commands.
                yield word
            return


@each_page(PAGES)
def test_the_commands_that_it_names_exist(page):
    shell = "\n".join(text for kind, _, text in blocks(page) if kind == "sh").replace("\\\n", " ")
    lines = re.findall(r"(?:^|\./run |\$\(|[;|&] |=\S+ )farm ([^\n]*?)(?:\)\"?)?$", shell, re.MULTILINE)
    lines += re.findall(r"`farm ([^`]+)`", FENCE.sub("", page.read_text()))
    assert [(line, word) for line in lines for word in unknown_words(line)] == []


@each_page(PAGES)
def test_its_links_lead_somewhere(page):
    def leads_somewhere(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not (anchor and target.exists()):
            return target.exists()
        headings = re.findall(r"^#+ (.*)", FENCE.sub("", target.read_text()), re.MULTILINE)
        return anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", FENCE.sub("", page.read_text()))
    assert [link for link in links if not leads_somewhere(link)] == []


def test_every_command_and_every_method_is_in_the_manual():
    cli, python = ((TOP / "docs" / name).read_text() for name in ("cli.md", "python.md"))
    commands = [
        f"farm {name} {member}".strip()
        for name, command in ROOT.commands.items()
        for member in getattr(command, "commands", [""])
        if not command.hidden
    ]
    assert [command for command in commands if command not in cli] == []
    assert [name for name in vars(Client) if name[0] != "_" and not re.search(rf"`{name}\b", python)] == []
