"""An admin looks after a customer, and the form says what a job will cost."""

import pytest
from playwright.sync_api import expect

from tests.support.fake_worker import FakeWorker
from tests.support.visitor import sign_in, signed_in

NAME = "cancelled/../Acme & Sons"
"""In an address it could pass for a cancel, or for another account."""


@pytest.mark.slow
def test_an_admin_sets_a_budget_cancels_a_job_and_erases_the_account(page, api_only, console_errors, answers):
    customer = FakeWorker(api_only).account(NAME)
    customer.submit()
    customer.finish(gpu_seconds=30)
    customer.submit()
    sign_in(page, api_only)
    page.get_by_label("Prompt", exact=True).fill("red")
    expect(page.locator("#estimate")).to_contain_text("of GPU time")
    page.get_by_role("link", name="Accounts").click()
    page.get_by_role("link", name=NAME).click()

    budget = page.get_by_label("GPU-seconds a month")
    budget.fill("-1")
    page.get_by_role("button", name="Save").click()
    expect(page.locator(".invalid + #complaint")).to_contain_text("greater than or equal to 0")
    assert "422" in console_errors.pop()
    budget.fill("120")
    page.get_by_role("button", name="Save").click()
    expect(page.locator("#account")).to_contain_text("30 s of 2 min used")
    with signed_in(api_only, customer.key) as visitor:
        assert "of budget left" in visitor.post("/estimate", data={"model": "demo", "prompt": "red"}).json()["text"]
        assert visitor.post("/estimate", data={"model": "demo"}).json() == {"text": ""}
        assert visitor.patch(f"/v1/accounts/{NAME}", json={"budget_gpu_seconds": None}).status_code == 403

    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#account")).to_contain_text("0 queued")
    answers.append(NAME)
    page.get_by_role("button", name="Erase").click()
    page.wait_for_url("**/accounts")
    assert NAME not in [account.name for account in api_only.client.accounts()]
    api_only.sql("DELETE FROM timings RETURNING model")
