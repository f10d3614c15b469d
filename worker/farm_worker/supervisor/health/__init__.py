"""Whether this worker is fit to take jobs, judged only by evidence of its own."""
