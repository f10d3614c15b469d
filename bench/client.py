"""Times the command line, shot lists and the client's transfers against a real API: python -m bench.client"""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.rig import Servers, Site
from farm import AsyncClient

LORA_MB = 512


def timed(work, repeats=1):
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def measure(site, folder):
    def command(*arguments, repeats=1):
        line = [sys.executable, "-m", "farm", *map(str, arguments)]
        return timed(lambda: subprocess.run(line, env=site.environment(), check=True, capture_output=True), repeats)

    yield "farm --help", command("--help", repeats=11)
    yield "farm jobs list", command("jobs", "list", repeats=5)

    job = site.client.submit("a red circle moving left")
    yield "1,000 reads of a job, Client", timed(lambda: [site.client.get(job) for _ in range(1000)])
    yield "1,000 reads of a job, bare httpx", timed(lambda: [site.http.get(f"/v1/jobs/{job.id}") for _ in range(1000)])

    async def read_many():
        async with AsyncClient(site.url, site.key) as client:
            await asyncio.gather(*(client.get(job) for _ in range(1000)))

    yield "1,000 reads of a job at once, AsyncClient", timed(lambda: asyncio.run(read_many()))

    for count in (100, 10_000):
        rows = (f"shot {count}-{i};a red circle, take {i};1,5;{i}\n" for i in range(count))
        (shots := folder / "shots.csv").write_text("name;prompt;seconds;seed\n" + "".join(rows))
        yield f"{count:,} shots, --dry-run", command("submit", shots, "--dry-run")
        yield f"{count:,} shots, submitted", command("submit", shots)
        yield f"{count:,} shots, found again", command("submit", shots)

    size = LORA_MB * 2**20
    header = json.dumps({"a.lora_A.weight": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    with (lora := folder / "lora.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.writelines(os.urandom(2**20) for _ in range(LORA_MB))
    yield f"A LoRA of {LORA_MB} MiB, uploaded", command("loras", "add", "big", lora)
    yield "The same again", command("loras", "add", "big", lora)


def main():
    with tempfile.TemporaryDirectory() as scratch, Servers(Path(scratch, "servers")) as servers, Site(servers) as site:
        site.start("api")
        site.client.set_limits("admin", requests_per_second=10**6)
        for name, seconds in measure(site, Path(scratch)):
            print(f"{name:44}{seconds:7.2f} s", flush=True)


if __name__ == "__main__":
    main()
