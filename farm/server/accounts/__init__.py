"""Accounts, which own jobs and files, and the keys that act for them."""
