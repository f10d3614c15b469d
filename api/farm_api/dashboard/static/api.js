// Calls the farm as the signed-in user, and says when that fails.

const CSRF = { "X-CSRF-Token": document.querySelector("meta[name=csrf-token]").content };
const READ_SECONDS = 10;
const CALL_SECONDS = 30;
const TOAST_SECONDS = 6;

/** Fetch a reply and its text. With `seconds`, a connection that hangs is given up. */
async function fetchText(address, options, seconds) {
  const deadline = new AbortController();
  const timer = seconds && setTimeout(() => deadline.abort(), seconds * 1000);
  try {
    const response = await fetch(address, { ...options, signal: deadline.signal });
    return { response, text: await response.text() };
  } catch {
    throw new Error(deadline.signal.aborted ? `The farm has not answered in ${seconds} s.` : "The farm can't be reached.");
  } finally {
    clearTimeout(timer);
  }
}

function parseJson(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

/** The reply's JSON, if it has any. A refusal is thrown as an Error with the API's `code` and `param`. */
export async function call(method, address, { body, headers } = {}) {
  const seconds = body instanceof FormData ? undefined : CALL_SECONDS; // an upload takes as long as it takes
  const { response, text } = await fetchText(address, { method, body, headers: { ...CSRF, ...headers } }, seconds);
  const reply = parseJson(text);
  if (response.ok) return reply;
  throw Object.assign(new Error(), reply?.error ?? { message: `The farm answered ${response.status}.` });
}

/** Another page, parsed but inert: it runs nothing and loads nothing. */
export async function read(address) {
  const { response, text } = await fetchText(address, {}, READ_SECONDS);
  if (response.status === 429) throw new Error("This account is making too many requests.");
  if (response.status >= 500) throw new Error(`The farm is unavailable (${response.status}).`);
  return new DOMParser().parseFromString(text, "text/html");
}

export const randomKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

let hiding;

/** Show a message for some seconds. It returns a function that hides it sooner. */
export function toast(message, seconds = TOAST_SECONDS) {
  const box = document.getElementById("toast");
  const hide = () => (box.hidden ||= box.textContent === message);
  Object.assign(box, { textContent: message, hidden: false });
  clearTimeout(hiding);
  hiding = setTimeout(hide, seconds * 1000);
  return hide;
}
