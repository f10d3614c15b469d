"""Puts the sleeping denoiser in place in the farm's engine, which imports nothing from bench/."""

import sys

if "farm_worker.engine" in sys.orig_argv:
    from bench.fleet import sleeper

    sleeper.install()
