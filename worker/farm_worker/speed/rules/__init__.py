"""The rules that `rewrites` applies. Each knows torch's functions, and no model.

A rule takes a node, and returns a traced value to replace it with, or None to leave it.
"""
