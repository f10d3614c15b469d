"""The chaos run: renders jobs while every part of the farm is broken in turn, and counts the damage."""
