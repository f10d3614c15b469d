"""Plain diffusers, tuned diffusers and the farm, side by side on one GPU."""
