"""Sparse attention that checks itself.

Nearby tokens form blocks. A block of queries attends exactly to the blocks of keys that score highest, and to one
pooled key for each of the others. A few rows of each head are computed exactly first, to see how many blocks it needs.
"""
