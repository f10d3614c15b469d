"""The fork server: starts a watcher for each socket that the supervisor sends it."""

import gc
import importlib
import os
import resource
import signal
import socket
import sys
from multiprocessing.connection import Connection

from PIL import Image

from farm_worker.media.decoders.watcher import watch


def preload() -> None:
    importlib.import_module("farm_worker.media.excerpts")
    Image.init()
    gc.freeze()  # or each child's first collection would copy every page


def serve(supervisor: socket.socket) -> None:
    """Run until the supervisor is gone."""
    while True:
        _message, descriptors, _flags, _address = socket.recv_fds(supervisor, bufsize=1, maxfds=1)
        if not descriptors:
            return
        with Connection(descriptors[0]) as task_connection:
            if os.fork() == 0:
                supervisor.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                watch(task_connection)
                os._exit(0)


if __name__ == "__main__":
    # A service manager signals all of a worker's processes. That must not look like a bad file.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the watchers
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    preload()
    serve(socket.socket(fileno=int(sys.argv[1])))
