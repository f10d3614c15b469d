// The form's file fields. What one shows is what is sent: both come from its attachment.
//
// An attachment has a `label`, perhaps a `thumbnail`, and a `source` for the request. A file that has just been chosen
// has a `key` into `unsent` instead, until it is uploaded.

import { call, randomKey } from "./api.js";

const THUMBNAIL_PIXELS = 80;
const unsent = new Map();
const attachments = new WeakMap();
const sourceInput = (drop) => drop.querySelector("[type=hidden]");

export function attachmentOf(drop) {
  if (attachments.has(drop)) return attachments.get(drop);
  const source = sourceInput(drop).value; // as the server filled it in
  return source ? { source, label: drop.querySelector("[data-empty]").textContent } : null;
}

export function showAttachment(drop, given) {
  const isLost = !given?.source && !unsent.has(given?.key); // it was chosen before the page was last loaded
  const attachment = isLost ? null : given;
  const label = drop.querySelector("[data-empty]");
  const picture = drop.querySelector("img");
  attachments.set(drop, attachment);
  sourceInput(drop).value = attachment?.source ?? "";
  drop.classList.toggle("filled", Boolean(attachment));
  label.textContent = attachment?.label ?? label.dataset.empty;
  if (attachment?.thumbnail) picture.src = attachment.thumbnail;
  else picture.removeAttribute("src");
}

export async function attach(drop, file) {
  const attachment = { key: randomKey(), label: file.name };
  unsent.set(attachment.key, file);
  showAttachment(drop, attachment);
  attachment.thumbnail = await thumbnailOf(file).catch(() => undefined); // a browser can't read every picture
  showAttachment(drop, attachmentOf(drop));
}

/** A file is uploaded once, however often the form is corrected. */
export async function upload(drop) {
  const attachment = attachmentOf(drop);
  if (!attachment || attachment.source) return;
  const body = new FormData();
  body.append("file", unsent.get(attachment.key));
  try {
    attachment.source = (await call("POST", "v1/files", { body })).id;
  } catch (error) {
    throw Object.assign(error, { control: drop.querySelector("[type=file]") });
  }
  showAttachment(drop, attachmentOf(drop));
}

async function thumbnailOf(file) {
  if (!file.type.startsWith("image/")) return undefined;
  const bitmap = await createImageBitmap(file, { resizeWidth: THUMBNAIL_PIXELS, resizeQuality: "high" });
  const canvas = Object.assign(document.createElement("canvas"), { width: bitmap.width, height: bitmap.height });
  canvas.getContext("2d").drawImage(bitmap, 0, 0);
  return canvas.toDataURL();
}
