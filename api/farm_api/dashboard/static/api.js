// Calls the farm as the signed-in user, and says when that fails.

const CSRF = { "X-CSRF-Token": document.querySelector("meta[name=csrf-token]").content };

/** The reply's JSON, if it has any. A refusal is thrown as an Error with the API's `code` and `param`. */
export async function call(method, address, { body, headers } = {}) {
  const response = await fetch(address, { method, body, headers: { ...CSRF, ...headers } }).catch(() => {
    throw new Error("The farm can't be reached. Try again shortly.");
  });
  const reply = await response.json().catch(() => null);
  if (response.ok) return reply;
  throw Object.assign(new Error(), reply?.error ?? { message: `The farm answered ${response.status}.` });
}

/** Another page, parsed but inert: it runs nothing and loads nothing. */
export async function read(address) {
  const response = await fetch(address);
  if (response.status >= 429) throw new Error(`The farm answered ${response.status}.`);
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

let hiding;

export function toast(message) {
  const box = document.getElementById("toast");
  Object.assign(box, { textContent: message, hidden: false });
  clearTimeout(hiding);
  hiding = setTimeout(() => (box.hidden = true), 6000);
}
