"""Shares one job's denoiser calls between the engines of a host.

The *owner* has the job. A *helper* is an idle engine that computes calls for it, holds no lease and writes nothing.
"""
