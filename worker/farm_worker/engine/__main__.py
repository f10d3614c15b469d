"""The engine's process. It lives exactly as long as its supervisor lets it."""

import gc
import os
import signal
import sys
import threading
from multiprocessing.connection import Connection
from queue import SimpleQueue

import structlog

from farm.server.logs import configure_logs
from farm.server.startup import importing
from farm_worker.protocol import Command, Pulse, Sender

connection = Connection(int(sys.argv[1]))
commands: SimpleQueue[Command] = SimpleQueue()


def listen() -> None:
    try:
        while True:
            commands.put(connection.recv())
    finally:
        os._exit(0)


# A signal to the whole process group is meant for the supervisor, which needs the engine in order to drain.
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda *_: None)
# Torch's CPU threads spin between kernels. Its own 300,000 turns make a render many times slower if anything else
# wants a core, and none at all costs a fifth on an idle machine.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")
# Transformers would otherwise fetch kernels' code from the Hub while a model loads.
os.environ.setdefault("USE_HUB_KERNELS", "NO")
# Huggingface_hub would otherwise call the Hub once, even when it is told to use only local files.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# A full collection looks through all that the compiler keeps, and the GPU idles for those 0.4 s. Jobs leave no tensors
# to it, so it may come after 200 partial collections, and not after 10.
gc.set_threshold(*gc.get_threshold()[:2], 200)
configure_logs("engine")
settings = connection.recv()
threading.Thread(target=listen, daemon=True).start()
try:
    with importing():
        from farm_worker.engine.choose_device import choose_device

        device, hello = choose_device(settings)
        from farm_worker.engine.engine import Engine
        from farm_worker.speed.regions import configure_compiler

    send = Sender(connection)
    configure_compiler(lambda compiling: send(Pulse(compiling)))
    if device.type == "cuda":
        from farm_worker.speed.backend import find_cache_keys

        threading.Thread(target=find_cache_keys, daemon=True).start()
    send(hello)
    Engine(settings, device, send).serve(commands)
except BaseException:  # noqa: BLE001 - jobs' threads would keep the process from exiting
    structlog.get_logger().exception("engine_failed")
    os._exit(1)
