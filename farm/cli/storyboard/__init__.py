"""Storyboards: a file of scenes that becomes one film."""
