"""Denoisers from single files: 16-bit or scaled-FP8 safetensors, and GGUF."""
