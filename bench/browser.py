"""Plays a 60 s demo video in Chromium from a page on another origin: the stream while it renders, then the MP4.

Needs `chromium` and `ffprobe` on PATH.

    ./run python -m bench.browser [--hls-js hls.min.js]
"""

import json
import os
import subprocess
import tempfile
from pathlib import Path

from bench import command_line
from tests.support.harness import Receiver, Servers, Site, until

SCENES = ["a red circle moving left", "a red circle moving up", "a blue square moving right"]
PAGE = """<video muted></video><script src="/hls.js"></script><script>
const video = document.querySelector("video"), {url, seek, library} = %s;
const event = name => new Promise(resolve => video.addEventListener(name, resolve, {once: true}));
const report = facts => fetch("/", {method: "POST", body: JSON.stringify(facts)});
async function reach(time) { while (video.currentTime < time) await event("timeupdate"); }
video.onerror = () => report({error: video.error.message});
setTimeout(() => report({error: `stalled at ${video.currentTime} s, readyState ${video.readyState}`}), 30000);
if (library) { const hls = new Hls(); hls.loadSource(url); hls.attachMedia(video); } else video.src = url;
(async () => {
  await video.play();
  const began = video.currentTime;
  await reach(Math.min(began + 5, video.duration - 0.2));
  if (seek) { video.currentTime = seek; await event("seeked"); await reach(seek + 1); }
  const frames = video.getVideoPlaybackQuality().totalVideoFrames;
  report({began, reached: video.currentTime, duration: String(video.duration), width: video.videoWidth, frames});
})().catch(error => report({error: String(error)}));
</script>"""
FLAGS = [
    "--headless",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
]


def play(url, seek=None, library=None):
    """Play a video for a few seconds, and return what the page reports. `library` is a copy of hls.js."""
    page = (PAGE % json.dumps({"url": url, "seek": seek, "library": bool(library)})).encode()

    def serve(request):
        if request.path == "/hls.js":
            return request.reply(200, library.read_bytes() if library else b"", Content_Type="text/javascript")
        return request.reply(200, page, Content_Type="text/html")

    with Receiver(serve) as origin, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        flags = [*FLAGS, f"--user-data-dir={profile}"]
        if os.geteuid() == 0:
            flags.append("--no-sandbox")
        with subprocess.Popen(["chromium", *flags, origin.url], stderr=subprocess.DEVNULL) as browser:
            try:
                return until(origin.events, 60)[0]
            finally:
                browser.terminate()


def print_frame_count(url):
    entries = "stream=duration,avg_frame_rate,nb_read_frames"
    command = ["ffprobe", "-v", "error", "-count_frames", "-show_entries", entries, "-of", "compact", url]
    subprocess.run(command, check=True)


def main():
    parser = command_line.parser(__doc__)
    parser.add_argument("--hls-js", type=Path, help="play the stream through this copy of hls.js as well")
    library = parser.parse_args().hls_js
    with tempfile.TemporaryDirectory() as scratch, Servers(Path(scratch)) as servers, Site(servers) as site:
        site.start("worker", "api", "keeper")
        job = site.client.submit(scenes=[{"prompt": prompt, "seconds": 20} for prompt in SCENES], seed=2)
        stream = until(lambda: site.client.get(job).stream_url)
        print("the stream opens with", site.client.get(job).segments, "segment")
        results = {"stream, live": play(stream)}
        if library:
            results["stream through hls.js, live"] = play(stream, library=library)
        print("meanwhile the job was", site.client.get(job).status)
        url = site.client.wait(job).outputs[0].url
        results |= {"stream, finished": play(stream, 45), "MP4": play(url, 45)}
        for name, facts in results.items():
            print(f"{name}: {facts}")
        print_frame_count(url)
    raise SystemExit(any("error" in facts for facts in results.values()))


if __name__ == "__main__":
    main()
