"""A real browser, whose every page must leave its console clean."""

import pytest
from playwright.sync_api import expect

from tests.support import chromium, debian

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    """Not for the session: while Playwright runs it holds this thread's event loop, which other tests need."""
    try:
        with chromium.running() as running:
            yield running
    except debian.NotInstalled as error:
        pytest.skip(str(error))


@pytest.fixture
def console_errors():
    """What pages have logged as errors. A test that provokes one takes it out again."""
    errors = []
    yield errors
    assert errors == []


@pytest.fixture
def answers():
    """What to type into the dialogs that ask for text. Every dialog is accepted."""
    return []


@pytest.fixture
def page(browser, console_errors, answers):
    with browser.new_context(ignore_https_errors=True) as context:
        page = context.new_page()
        page.set_default_timeout(60_000)
        page.on("console", lambda message: message.type == "error" and console_errors.append(message.text))
        page.on("pageerror", lambda error: console_errors.append(str(error)))
        page.on("dialog", lambda dialog: dialog.accept(answers.pop() if answers else None))
        yield page
