"""Runs one denoiser call on several ranks, each a process with the same model and the same call (Ulysses).

Each rank takes a share of the tokens, as the model's `_cp_plan` says. Around an attention, the ranks trade their
share of the tokens for all the tokens of a share of the heads, and trade back afterwards.
"""
