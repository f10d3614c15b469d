"""The client's calls for keys, an account's limits and its webhook secret."""

from farm.client.session import Session, route
from farm.spec.admin import AccountLimits, IssuedKey, Key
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

    async def set_limits(self, /, account: str, **limits: int | None) -> AccountLimits:
        path = route("/v1/accounts/{}", account)
        return AccountLimits(**await self.request("PATCH", path, json=limits))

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
