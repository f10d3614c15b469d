"""The client's calls for keys, accounts, private models and the webhook secret."""

from collections.abc import Sequence

from farm.client.session import Session, route
from farm.spec.admin import Account, AccountLimits, IssuedKey, Key, Restricted, Restriction
from farm.spec.job import Delivery

DAY = 86400


class AccountCalls(Session):
    async def keys(self) -> list[Key]:
        return await self._list(Key, "/v1/keys")

    async def create_key(self, account: str, *, admin: bool = False) -> IssuedKey:
        """Make a key for an account, and the account if it is new."""
        body = {"name": account, "admin": admin}
        return IssuedKey(**await self.request("POST", "/v1/keys", json=body))

    async def rotate_key(self, key_id: str, *, grace_seconds: float = DAY) -> IssuedKey:
        path = route("/v1/keys/{}/rotate", key_id)
        return IssuedKey(**await self.request("POST", path, json={"grace_seconds": grace_seconds}))

    async def revoke_key(self, key_id: str) -> Key:
        return Key(**await self.request("DELETE", route("/v1/keys/{}", key_id)))

    async def accounts(self) -> list[Account]:
        return await self._list(Account, "/v1/accounts")

    async def account(self, name: str) -> Account:
        return Account(**await self.request("GET", route("/v1/accounts/{}", name)))

    async def erase_account(self, name: str) -> None:
        """Delete an account and all that it stored. A large one is listed as `erasing` for a while afterwards."""
        await self.request("DELETE", route("/v1/accounts/{}", name))

    async def restrictions(self) -> list[Restriction]:
        return await self._list(Restriction, "/v1/restrictions")

    async def restrict(self, kind: Restricted, name: str, accounts: Sequence[str]) -> Restriction:
        """Let only these accounts, and admins, see and use a model or a LoRA."""
        path = route("/v1/restrictions/{}/{}", kind, name)
        return Restriction(**await self.request("PUT", path, json={"accounts": accounts}))

    async def lift_restriction(self, kind: Restricted, name: str) -> None:
        await self.request("DELETE", route("/v1/restrictions/{}/{}", kind, name))

    async def set_limits(self, /, account: str, **limits: float | None) -> AccountLimits:
        """Change the limits that are given, and return them all. `budget_gpu_seconds=None` removes the budget."""
        path = route("/v1/accounts/{}", account)
        now = await self.request("PATCH", path, json=limits)
        if "budget_gpu_seconds" not in now:  # The reply has it only if the request named it.
            now["budget_gpu_seconds"] = (await self.account(account)).budget_gpu_seconds
        return AccountLimits(**now)

    async def sign_in_link(self) -> str:
        """An address that opens the dashboard, once, as this key."""
        reply = await self._post("/v1/sign-in-links")
        return str(reply["url"])

    async def webhook_secret(self) -> str:
        reply = await self.request("GET", "/v1/webhooks/secret")
        return str(reply["secret"])

    async def rotate_webhook_secret(self, *, grace_seconds: float = DAY) -> str:
        body = {"grace_seconds": grace_seconds}
        reply = await self.request("POST", "/v1/webhooks/secret/rotate", json=body)
        return str(reply["secret"])

    async def redeliver(self, delivery_id: str) -> Delivery:
        return Delivery(**await self._post(route("/v1/deliveries/{}/redeliver", delivery_id)))
