"""A farm whose every process can be started, stopped and killed apart. The benchmarks and the tests share it."""

import json
import os
import secrets
import shlex
import signal
import sys
import threading
import time
from contextlib import contextmanager, suppress
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx2
import psutil
import psycopg
from standardwebhooks import Webhook

from farm import Client, FarmError
from farm.cli.local import identity, servers
from farm.cli.local.children import Children, Program
from farm.cli.local.folder import Folder
from farm.cli.local.programs import ensure_programs
from farm.server.accounts import keys
from farm.server.db import Database
from farm.server.db.migrate import migrate
from farm.server.models import registry
from farm.server.settings import Settings
from tests.support.relay import Relay

TEMPLATE = "migrated"
"""The database that each site's is copied from."""
ADDRESS_SETTINGS = {"postgres": "database_url", "redis": "redis_url", "s3": "s3_endpoint"}


def until(condition, seconds=90, every=0.05):
    """Poll a condition, and return its first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Still not so after {seconds} s")
        time.sleep(every)
    return value


class Processes:
    """Named child processes, each with a log."""

    def __init__(self, path):
        path.mkdir(parents=True, exist_ok=True)
        self.folder = Folder(path)
        self.children = Children(self.folder)
        self.programs = {}

    def launch(self, program):
        self.programs[program.name] = program
        self.children.start(program)

    def process(self, name):
        return self.children.process(name)

    def send(self, name, number):
        """Send a signal to the process and all its descendants, as when a machine dies or freezes."""
        with suppress(psutil.Error):
            for process in [self.process(name), *self.process(name).children(recursive=True)]:
                with suppress(psutil.Error):
                    process.send_signal(number)

    def kill(self, name):
        self.send(name, signal.SIGKILL)
        self.process(name).wait()

    def kill_all(self):
        for name in self.programs:
            self.kill(name)

    def remove(self, name):
        """End a process for good."""
        self.children.stop([name])
        del self.programs[name]

    @contextmanager
    def frozen(self, *names):
        for name in names:
            self.send(name, signal.SIGSTOP)
        try:
            yield
        finally:
            for name in names:
                self.send(name, signal.SIGCONT)

    def revive(self):
        """Start again those that have exited."""
        for program in self.children.exited():
            self.children.start(program)

    def log(self, name):
        return self.folder.log(name).read_text()

    def logged(self, name, event):
        """The lines of a process's log that tell of this event."""
        lines = self.log(name).splitlines()
        return [json.loads(line) for line in lines if line.startswith("{") and f'"event": "{event}"' in line]


class Servers(Processes):
    """PostgreSQL, Valkey and Garage, as `farm up` runs them."""

    def __init__(self, path):
        super().__init__(path)
        self.identity = identity.load(self.folder)
        self.sites = 0
        self.free_redis_databases = list(range(16))
        servers.start_servers(ensure_programs(print), self.folder, self.identity, self.children)
        self._make_template()

    def database_url(self, name):
        return f"{self.identity.settings()['FARM_DATABASE_URL'].rpartition('/')[0]}/{name}"

    def redis_url(self, number):
        return f"{self.identity.settings()['FARM_REDIS_URL'].rpartition('/')[0]}/{number}"

    def administer(self, statement):
        """Run a statement about the whole Postgres server."""
        with psycopg.connect(self.database_url("postgres"), autocommit=True) as connection:
            connection.execute(statement)

    def _make_template(self):
        self.administer(f"CREATE DATABASE {TEMPLATE}")
        db = Database(self.database_url(TEMPLATE))
        migrate(db)
        with db.begin() as tx:
            registry.add_presets(tx)
        db.close()

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self.send("garage", signal.SIGKILL)  # it would wait ten seconds for idle connections to close
        self.children.close()


class Site(Processes):
    """A farm with a database, a queue and a prefix of its own. Keywords are settings, such as lease_seconds=2."""

    def __init__(self, servers, **settings):
        servers.sites += 1
        name = f"site{servers.sites}"
        super().__init__(servers.folder.path / name)
        self.servers = servers
        self.key = secrets.token_hex(16)
        port = identity.free_port()
        self.url = f"http://127.0.0.1:{port}"
        self._relays = []
        self._redis_database = servers.free_redis_databases.pop()
        own = {
            "database_url": servers.database_url(name),
            "redis_url": servers.redis_url(self._redis_database),
            "s3_prefix": name,
            "port": port,
            "public_url": self.url,
            "outbound_allow": "127.0.0.1",
            "api_processes": 1,
            "weights_dir": self.folder.path / "weights",
        }
        self.env = servers.identity.settings() | variables(own | settings)
        servers.administer(f"CREATE DATABASE {name} TEMPLATE {TEMPLATE}")
        self.db = Database(self.env["FARM_DATABASE_URL"])
        with self.db.begin() as tx:
            keys.ensure_admin(tx, self.key)
        self.client = Client(self.url, self.key, retry_seconds=60)
        self.http = httpx2.Client(base_url=self.url, headers={"Authorization": f"Bearer {self.key}"}, timeout=120)

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self.kill_all()
        self.children.close()
        self.client.close()
        self.http.close()
        self.db.close()
        for relay in self._relays:
            relay.refuse()
        self.servers.free_redis_databases.insert(0, self._redis_database)

    def relay(self, server):
        """A relay to "postgres", "redis" or "s3", for `start("worker", database_url=relay.url)` and the like."""
        relay = Relay(self.env[f"FARM_{ADDRESS_SETTINGS[server].upper()}"])
        self._relays.append(relay)
        return relay

    def settings_with(self, **settings):
        """The site's settings with some changed, such as s3_endpoint=relay.url."""
        env = self.env | variables(settings)
        own = {name: value for name, value in env.items() if name.startswith("FARM_")}
        return Settings(**{name.removeprefix("FARM_").lower(): value for name, value in own.items()})

    @property
    def settings(self):
        return self.settings_with()

    def environment(self, **settings):
        """The variables for a process of this site, or for a command that talks to it."""
        outside = {name: value for name, value in os.environ.items() if not name.startswith("FARM_")}
        client = {"FARM_URL": self.url, "FARM_API_KEY": self.key, "TMPDIR": str(self.folder.path)}
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])]))
        return outside | self.env | client | {"PYTHONPATH": path} | variables(settings)

    def start(self, *names, wait=True, **settings):
        """Start processes. A name is a role, with any suffix: api, keeper, worker-2."""
        for name in names:
            command = [sys.executable, "-m", "farm", name.partition("-")[0]]
            self.launch(Program(name, command, options={"env": self.environment(**settings)}))
        if wait:
            self.wait_for(*names)

    def wait_for(self, *names):
        for name in names:
            until(lambda name=name: self._is_ready(name), 300)

    def _is_ready(self, name):
        if self.process(name).poll() is not None:
            raise RuntimeError(f"{name} exited:\n{self.log(name)}")
        if name.startswith("worker"):
            return self.worker(name).get("state") in ("idle", "rendering")
        if name.startswith("keeper"):
            return '"ready"' in self.log(name)
        with suppress(httpx2.TransportError):
            return self.http.get("/readyz").is_success
        return False

    def worker(self, name):
        """The worker's row, which is empty until it has reported or while Postgres is away."""
        try:
            rows = self.sql("SELECT * FROM workers WHERE id LIKE %(id)s", id=f"%-{self.process(name).pid}-%")
        except FarmError:
            return {}
        return rows[0] if rows else {}

    def engine(self, name):
        return next(child for child in self.process(name).children() if "farm_worker.engine" in child.cmdline())

    def holder(self, job):
        """The name of the worker that has the job's latest attempt."""
        worker = until(lambda: self.client.get(job).attempts)[-1].worker
        return next(name for name in self.programs if f"-{self.process(name).pid}-" in worker)

    def reaches(self, job, fraction, seconds=90):
        """Wait until the job has made this much progress, and return it as it then is."""

        def if_reached():
            current = self.client.get(job)
            return current if current.progress.fraction >= fraction else None

        return until(if_reached, seconds)

    def until_denoising(self, name, **request):
        """Render a job, and return the seconds from just before its submission until its first step began."""
        submitted = time.time()
        job = self.client.generate(**request)
        began = next(event for event in self.logged(name, "denoising") if event["job"] == job.id)
        return datetime.fromisoformat(began["timestamp"]).timestamp() - submitted

    def add_model(self, name, source, **options):
        self.client.request("POST", "/v1/models", json={"name": name, "source": str(source), "options": options})

    def sql(self, statement, **values):
        with self.db.begin(long=True) as tx:
            return tx.all(dict, statement, **values)


def variables(settings):
    """Turn keywords into environment variables. Lower-case names are the farm's settings."""
    return {name if name.isupper() else f"FARM_{name.upper()}": str(value) for name, value in settings.items()}


def parse_env(text):
    """The variables of an env file, such as an invite."""
    return dict(line.split("=", 1) for line in shlex.split(text))


class Receiver:
    """A webhook receiver and file server on loopback. `answer(handler)` may reply instead of the usual 204."""

    def __init__(self, answer=None):
        self.posts = []
        """Each as (headers, body, time)."""
        self.answer = answer
        self.port = identity.free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.start()

    def start(self):
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                self.body = self.rfile.read(int(self.headers["Content-Length"]))
                receiver.posts.append((dict(self.headers), self.body, time.time()))
                self.do_GET()

            def do_GET(self):
                with suppress(OSError):
                    answered = receiver.answer and receiver.answer(self)
                    if not answered:
                        self.reply(204)

            def reply(self, status, body=b"", **headers):
                self.send_response(status)
                for name, value in {"Content_Length": len(body), **headers}.items():
                    if value is not None:
                        self.send_header(name.replace("_", "-"), str(value))
                self.end_headers()
                self.wfile.write(body)
                return True

            def log_message(self, *arguments):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 256

        self._server = Server(("127.0.0.1", self.port), Handler)
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self.stop()

    def events(self, secret=None):
        """The bodies received. With a secret, each must carry its signature."""
        if secret is None:
            return [json.loads(body) for _, body, _ in self.posts]
        return [Webhook(secret).verify(body, headers) for headers, body, _ in self.posts]
