"""Few files are decoded at once, and one account's files leave room for another's."""

import threading
from contextlib import ExitStack

import pytest

from farm_worker.media.decoders import slots
from farm_worker.media.decoders.slots import SLOTS, Slots


class MustWait(Exception):
    pass


@pytest.fixture
def take(monkeypatch):
    """Takes a slot for an account and keeps it, or says that it would have to wait."""
    monkeypatch.setattr(slots, "CHECK_SECONDS", 0)
    shared = Slots()

    def take_slot(account):
        checks = []

        def give_up_waiting():
            checks.append(None)
            if len(checks) > 1:
                raise MustWait

        try:
            held.enter_context(shared.hold(account, give_up_waiting))
        except MustWait:
            return False
        return True

    with ExitStack() as held:
        yield take_slot


def test_two_accounts_with_many_files_leave_a_slot_for_a_third(take):
    assert sum(take(account=1) for _ in range(12)) == 2
    assert sum(take(account=2) for _ in range(12)) == 1
    assert take(account=3)


def test_many_accounts_share_few_slots(take):
    assert sum(take(account) for account in range(12)) == SLOTS


def test_a_file_that_waits_holds_up_no_other_account_and_gets_the_slot_that_is_freed():
    shared = Slots()
    waiting = threading.Event()
    served = threading.Event()

    def third_file():
        with shared.hold(1, waiting.set):
            served.set()

    with shared.hold(1, lambda: None):
        with shared.hold(1, lambda: None):
            threading.Thread(target=third_file, daemon=True).start()
            waiting.wait()
            with shared.hold(2, lambda: None):
                assert not served.is_set()
        assert served.wait(30)
