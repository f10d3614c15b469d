// Trades a key, or the token in a sign-in link, for the session's cookie.

import { call } from "./api.js";

const form = document.getElementById("sign-in");

async function signIn(headers) {
  try {
    await call("POST", "sign-in", { headers });
    if (location.pathname.endsWith("/sign-in")) location.replace(document.baseURI);
    else location.reload();
  } catch (error) {
    Object.assign(form.querySelector(".notice"), { textContent: error.message, hidden: false });
  }
}

function followLink() {
  const token = location.hash.slice(1);
  if (!token || !location.pathname.endsWith("/sign-in")) return;
  history.replaceState(null, "", location.pathname);
  signIn({ "X-Sign-In-Link": token });
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  signIn({ Authorization: `Bearer ${form.elements.key.value.trim()}` });
});
addEventListener("hashchange", followLink);
followLink();
