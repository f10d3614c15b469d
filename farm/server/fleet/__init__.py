"""The fleet as a whole: its workers and their capacity, its usage, commands to its workers, and invites to join it."""
