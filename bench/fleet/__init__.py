"""The fleet beside a textbook job queue. docs/scaling.md has the figures, and the command for each."""
