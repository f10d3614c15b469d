// Keeps the element marked `data-region` current by reading it again every `data-seconds`, and changing only what differs.
// That leaves focus, selection and a playing video as they are.

import { read, toast } from "./api.js";

const region = document.querySelector("main [id][data-region]");
const keyOf = (node) => node.dataset?.key ?? node.nodeName;
const RETRY_SECONDS = 4;
const WARNING_SECONDS = 60; // or until a reading works
let hideWarning;
let timer;
let latestRead = 0; // the number of the only read whose answer still counts

function morph(node, wanted) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.nodeValue !== wanted.nodeValue) node.nodeValue = wanted.nodeValue;
    return;
  }
  const kept = "keep" in wanted.dataset && wanted.dataset.keep === node.dataset.keep;
  for (const name of node.getAttributeNames()) if (!wanted.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of wanted.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  if (kept) return;

  // Text between elements is matched by place, so that no element has to move: moving a video would stop it.
  const spare = Map.groupBy(node.children, keyOf);
  const pairs = [...wanted.childNodes].map((child) => [child, spare.get(keyOf(child))?.shift()]);
  for (const gone of [...spare.values()].flat()) gone.remove();
  let place = node.firstChild;
  for (const [child, element] of pairs) {
    const isText = child.nodeType === Node.TEXT_NODE;
    while (!isText && place?.nodeType === Node.TEXT_NODE) {
      place = place.nextSibling;
      (place?.previousSibling ?? node.lastChild).remove();
    }
    const match = isText && place?.nodeType === Node.TEXT_NODE ? place : element;
    if (match) morph(match, child);
    if (match && match === place) place = place.nextSibling;
    else node.insertBefore(match ?? child, place);
  }
  while (place?.nextSibling) place.nextSibling.remove();
  place?.remove();
}

function schedule(seconds = region.dataset.seconds) {
  clearTimeout(timer);
  if (seconds && !document.hidden) timer = setTimeout(refresh, seconds * 1000);
}

/** Stop until the next `refresh`. A page that is being left must not reload because its subject has gone. */
export function pause() {
  latestRead += 1;
  clearTimeout(timer);
}

export async function refresh() {
  if (!region) return;
  const thisRead = ++latestRead;
  try {
    const wanted = (await read(region.dataset.region || location.href)).getElementById(region.id);
    if (thisRead !== latestRead) return;
    if (!wanted) return location.reload(); // signed out, or the job was deleted
    morph(region, wanted);
    hideWarning?.();
    document.dispatchEvent(new Event("refreshed"));
    schedule();
  } catch (error) {
    if (thisRead !== latestRead) return;
    hideWarning = toast(`${error.message} This page may be out of date. Trying again…`, WARNING_SECONDS);
    schedule(RETRY_SECONDS);
  }
}

if (region) {
  schedule();
  addEventListener("pageshow", ({ persisted }) => persisted && refresh());
  document.addEventListener("visibilitychange", () => !document.hidden && region.dataset.seconds && refresh());
}
