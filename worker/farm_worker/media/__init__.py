"""Files in and out: decoding a job's inputs in child processes, and encoding its outputs."""
