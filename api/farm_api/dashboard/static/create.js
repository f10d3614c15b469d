// The form: another model's fields, scenes, uploads, and submitting.

import { call, read, toast } from "./api.js";

const form = document.getElementById("create");
const fileIds = new WeakMap(); // so that a file is uploaded once, however often the form is corrected
let idempotencyKey; // lasts until the form changes, so that a second click makes no second job

/** What has been typed or chosen stays, where the other model takes it too. */
async function showModel(name) {
  const address = new URL(location);
  address.searchParams.set("model", name);
  const fresh = (await read(address)).getElementById(form.id);
  if (form.elements.model.value !== name) return;
  if (!fresh) return location.assign(address);
  for (const old of form.querySelectorAll("[data-carry]")) fresh.querySelector(`[id="${old.id}"]`)?.replaceWith(old);
  form.replaceChildren(...fresh.childNodes);
  form.elements.model.focus();
  history.replaceState(null, "", address);
}

function showFile(drop) {
  const [file] = drop.querySelector("[type=file]").files;
  const picture = drop.querySelector("img");
  const label = drop.querySelector("[data-empty]");
  drop.querySelector("[type=hidden]").value = "";
  drop.classList.toggle("filled", Boolean(file));
  label.textContent = file?.name ?? label.dataset.empty;
  URL.revokeObjectURL(picture.src);
  picture.removeAttribute("src");
  picture.onerror = () => picture.removeAttribute("src");
  if (file?.type.startsWith("image/")) picture.src = URL.createObjectURL(file);
}

async function upload(drop) {
  const [file] = drop.querySelector("[type=file]").files;
  const source = drop.querySelector("[type=hidden]");
  if (!file) return;
  const body = new FormData();
  body.append("file", file);
  if (!fileIds.has(file)) fileIds.set(file, (await call("POST", "v1/files", { body })).id);
  source.value = fileIds.get(file);
}

/** Under the field that the farm blames, or else above the button. */
function complain(error) {
  const notice = form.querySelector("#complaint");
  const blames = (field) => field.dataset.param.split(" ").some((name) => `${error.param}.`.startsWith(`${name}.`));
  const field = [...form.querySelectorAll("[data-param]")].find(blames);
  notice.textContent = field ? error.message.replace(`${error.param}: `, "") : error.message;
  notice.hidden = false;
  if (field) {
    field.classList.add("invalid");
    field.closest("details")?.setAttribute("open", "");
    field.after(notice);
    field.querySelector("input, select, textarea").focus();
  }
  notice.scrollIntoView({ block: "nearest" });
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const button = form.querySelector(".primary");
  if (button.disabled) return;
  form.querySelector(".invalid")?.classList.remove("invalid");
  button.parentNode.before(Object.assign(form.querySelector("#complaint"), { hidden: true }));
  button.disabled = true;
  idempotencyKey ??= crypto.getRandomValues(new Uint32Array(4)).join("-");
  try {
    button.textContent = "Sending…";
    await Promise.all([...form.querySelectorAll(".drop")].map(upload));
    const headers = { "Idempotency-Key": idempotencyKey };
    const job = await call("POST", "jobs", { body: new URLSearchParams(new FormData(form)), headers });
    location.assign(new URL(`jobs/${job.id}`, document.baseURI));
  } catch (error) {
    complain(error);
  }
  Object.assign(button, { disabled: false, textContent: "Render" });
});

addEventListener("pageshow", () => (idempotencyKey = undefined));
form.addEventListener("input", () => (idempotencyKey = undefined));

form.addEventListener("change", ({ target }) => {
  idempotencyKey = undefined;
  if (target.name === "model") showModel(target.value).catch((error) => toast(error.message));
  if (target.type === "file") showFile(target.closest(".drop"));
});

form.addEventListener("click", ({ target }) => {
  const button = target.closest("button[type=button]");
  if (!button) return;
  idempotencyKey = undefined;
  const drop = button.closest(".drop");
  if (drop) {
    drop.querySelector("[type=file]").value = "";
    showFile(drop);
  } else if (button.id === "add-scene") {
    button.before(form.querySelector("template").content.cloneNode(true));
    button.previousElementSibling.querySelector("textarea").focus();
  } else {
    button.closest(".scene").remove();
  }
});

form.addEventListener("keydown", ({ key, ctrlKey, metaKey }) => key === "Enter" && (ctrlKey || metaKey) && form.requestSubmit());

for (const type of ["dragover", "dragleave", "drop"]) {
  form.addEventListener(type, (event) => {
    const drop = event.target.closest?.(".drop");
    if (!drop) return;
    event.preventDefault();
    drop.classList.toggle("over", type === "dragover");
    if (type !== "drop" || !event.dataTransfer.files.length) return;
    const input = drop.querySelector("[type=file]");
    input.files = event.dataTransfer.files;
    input.dispatchEvent(new Event("change", { bubbles: true }));
  });
}
