"""The fleet as a whole: its queue, its timings and usage, commands to its workers, and invites to join it."""
