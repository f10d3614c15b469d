"""What this machine has, and whether that is enough for a model. None of it loads torch."""
