// What every page does: buttons that call the API, filters, and tiles that play under the pointer.

import { call, toast } from "./api.js";
import { refresh } from "./live.js";

document.addEventListener("click", async ({ target }) => {
  const button = target.closest("[data-post], [data-delete]");
  if (!button) return;
  const { post, delete: doomed, confirm: question, then } = button.dataset;
  if (question && !confirm(question)) return;
  const headers = button.closest(".worker") ? { Prefer: "wait=3" } : {}; // a command is carried out in a moment
  button.disabled = true;
  try {
    const reply = await call(post ? "POST" : "DELETE", post ?? doomed, { headers });
    if (reply?.status === "failed" && reply.action) throw new Error(reply.error);
    // On the way to another page it stays disabled, or a double click would make two jobs.
    if (then) return location.assign(new URL(then.replace("{id}", reply?.id), document.baseURI));
    await refresh();
  } catch (error) {
    toast(error.message);
  }
  button.disabled = false;
});

document.querySelector("[data-submit-on-change]")?.addEventListener("change", ({ target }) => target.form.submit());

document.addEventListener("pointerover", ({ target, pointerType }) => {
  const frame = target.closest("[data-clip]");
  if (!frame || pointerType !== "mouse" || frame.querySelector("video")) return;
  if (matchMedia("(prefers-reduced-motion)").matches) return;
  const video = document.createElement("video");
  Object.assign(video, { muted: true, loop: true, autoplay: true, src: frame.dataset.clip });
  frame.querySelector(".thumb").append(video);
  frame.addEventListener("pointerleave", () => video.remove(), { once: true });
});
