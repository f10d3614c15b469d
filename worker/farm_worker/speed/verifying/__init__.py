"""Compares each speed-up with the stock path, on the user's own weights and inputs, and keeps those that agree."""
