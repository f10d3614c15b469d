"""A job's life in Postgres. Start at `transitions`: nothing else changes a job's status."""
