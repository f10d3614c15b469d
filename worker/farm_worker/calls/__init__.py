"""A denoiser call, and the loop that batches, journals and runs calls."""
