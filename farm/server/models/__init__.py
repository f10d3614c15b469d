"""The registry of models and LoRAs."""
