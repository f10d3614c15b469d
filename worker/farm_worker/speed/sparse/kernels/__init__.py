"""The Triton kernels of sparse attention, which `triton_blocks.py` launches."""
