"""Uploaded models and LoRAs on this machine's disk."""
