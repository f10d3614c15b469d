"""The jobs that wait: their order, their number, and when each should be done."""
