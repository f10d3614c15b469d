"""What a job does on its own thread in the engine: one pipeline call for each window."""
