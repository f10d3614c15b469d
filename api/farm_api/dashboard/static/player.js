// Plays a job's video, and follows a long one as it renders.
//
// Chromium plays only the segments that the playlist held when it was loaded. So when the player has run out and the
// job has more, it loads the newer version and goes on from the same moment. The last version is the finished file.

const HLS = "application/vnd.apple.mpegurl";
const versions = new WeakMap();

function hold(screen, video) {
  const canvas = screen.querySelector("canvas");
  if (!video.videoWidth) return;
  Object.assign(canvas, { width: video.videoWidth, height: video.videoHeight });
  canvas.getContext("2d").drawImage(video, 0, 0); // shown through the video while that loads
}

function follow(screen) {
  const video = screen.querySelector("video");
  const { source, version } = screen.dataset;
  const loaded = versions.get(video);
  const playable = version === "file" || video.canPlayType(HLS);
  video.hidden = !playable;
  screen.querySelector("p").hidden = playable;
  if (!playable || loaded === version) return;

  if (loaded === undefined) {
    // Browsers start only silent video by themselves. With several outputs, the viewer chooses.
    video.muted = video.autoplay = !screen.closest(".several");
    video.addEventListener("ended", () => follow(screen));
  } else {
    const playing = !video.paused && !video.error;
    if (playing && version !== "file") return;
    if (video.seeking || (!video.readyState && !video.error)) return void setTimeout(follow, 300, screen);
    const moment = video.currentTime;
    video.autoplay = playing || video.ended || (video.autoplay && !moment);
    video.addEventListener("loadedmetadata", () => (video.currentTime = moment), { once: true });
    video.removeAttribute("poster");
    hold(screen, video);
  }
  versions.set(video, version);
  video.loop = version === "file" && loaded === undefined;
  video.src = source;
}

const followAll = () => document.querySelectorAll("[data-source]").forEach(follow);
document.addEventListener("refreshed", followAll);
followAll();
