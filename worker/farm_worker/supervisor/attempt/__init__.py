"""One attempt at a job: what it starts from, and what it stores."""
