"""Runs whatever reads a user's file in a process of its own, with limits on time and memory.

    supervisor (pool.py) -> fork server (__main__.py) -> watcher (watcher.py) -> decoder

The fork server has the libraries loaded, so a decoder starts in milliseconds. Each task has a
socket from the supervisor to its watcher, and the watcher kills the decoder when that closes. So a
decoder ends with its attempt, and with the supervisor, however stuck it is in a C library.

multiprocessing's fork server would not do: its children outlive a killed parent, and it needs a
socket file on the scratch disk, which may be full.
"""
