"""Upscalers, in any architecture that spandrel knows."""
