// What every page does: buttons that call the API, filters, and tiles that play under the pointer.

import { call, toast } from "./api.js";
import { pause, refresh } from "./live.js";

/** Where a button leads. After a deletion that is the page of the gallery or the batch that the visitor came from. */
function destination(then, reply) {
  const address = new URL(then.replace("{id}", reply?.id), document.baseURI);
  const lists = ["gallery?", "batches/"].map((list) => new URL(list, document.baseURI).href);
  const cameFromList = lists.some((list) => document.referrer.startsWith(list));
  return then === "gallery" && cameFromList ? document.referrer : address;
}

/** Why a call that was accepted didn't do what its button says, or null if it did. */
function findWarning(address, reply) {
  if (!reply) return null;
  if (reply.action && reply.status === "failed") return reply.error;
  const hadEnded = address.includes("/cancel") && ["succeeded", "failed"].includes(reply.status);
  return hadEnded ? `Too late: it had ${reply.status} already.` : null;
}

/** What can least be undone asks for a name to be typed again. */
function isConfirmed({ confirm: question, retype }) {
  if (retype) return prompt(question) === retype;
  return !question || confirm(question);
}

document.addEventListener("click", async ({ target, detail: clicks }) => {
  const button = target.closest("[data-post], [data-delete]");
  if (!button || clicks > 1) return; // a double click's second half would land on the button that took its place
  const { post, then } = button.dataset;
  const address = post ?? button.dataset.delete;
  if (!isConfirmed(button.dataset)) return;
  const headers = button.closest(".worker") ? { Prefer: "wait=3" } : {}; // a command is carried out in a moment
  button.disabled = true;
  if (then) pause();
  try {
    const reply = await call(post ? "POST" : "DELETE", address, { headers });
    const warning = findWarning(address, reply);
    if (warning) toast(warning);
    // On the way to another page it stays disabled, or a double click would make two jobs.
    if (then) return location.assign(destination(then, reply));
  } catch (error) {
    toast(error.message);
  }
  await refresh();
  button.disabled = false;
  if (document.activeElement !== document.body) return;
  (button.isConnected ? button : document.querySelector("main")).focus({ preventScroll: true });
});

const filters = document.querySelector("[data-submit-on-change]");
filters?.addEventListener("change", () => filters.submit());
addEventListener("pageshow", () => filters?.reset()); // after Back, they would show the choice that led away

document.addEventListener("pointerover", ({ target, pointerType }) => {
  const frame = target.closest("[data-clip]");
  if (!frame || pointerType !== "mouse" || frame.querySelector("video")) return;
  if (matchMedia("(prefers-reduced-motion)").matches) return;
  const video = document.createElement("video");
  Object.assign(video, { muted: true, loop: true, autoplay: true, src: frame.dataset.clip });
  frame.querySelector(".thumb").append(video);
  frame.addEventListener("pointerleave", () => video.remove(), { once: true });
});
