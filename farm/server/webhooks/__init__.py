"""Webhooks: an outbox in Postgres, and the courier that empties it."""
