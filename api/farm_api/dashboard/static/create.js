// The form: another model's fields, its buttons, and submitting.

import { call, randomKey, read, toast } from "./api.js";
import { addScene, restoreDraft, saveDraft } from "./draft.js";
import { attach, showAttachment, upload } from "./files.js";

const SAVE_MILLISECONDS = 400; // browsers limit how often a page may write to its history
const PLAINER_WORDS = [
  [/^(Input|String|Value) should /, "It should "],
  [/^Field required$/, "Fill this in."],
  [/ a valid integer.*/, " a whole number"],
];

const form = document.getElementById("create");
let idempotencyKey; // lasts until the form changes, so that a second click makes no second job
let saving;

function onChange() {
  idempotencyKey = undefined;
  saving ??= setTimeout(() => {
    saving = undefined;
    saveDraft();
  }, SAVE_MILLISECONDS);
}

async function showModel(name) {
  const address = new URL(location);
  address.searchParams.set("model", name);
  const fresh = (await read(address)).getElementById(form.id);
  if (form.elements.model.value !== name) return;
  saveDraft(address);
  if (!fresh) return location.reload(); // signed out, or the model was removed
  form.replaceChildren(...fresh.childNodes);
  restoreDraft();
  form.elements.model.focus();
}

/** The control that an error's `param` names. The first scene's are the main prompt, its seconds, and `first.FIELD`. */
function blamedControl(param) {
  const [, number, member] = param?.match(/^scenes\.(\d+)\.?(\w*)/) ?? [];
  const scene = form.querySelectorAll(".scene")[number - 1];
  if (scene) return controlFor(scene, member) ?? scene.querySelector(`[name$="[${member}]"]`) ?? scene.querySelector("[name]");
  if (number) return controlFor(form, `first.${member}`) ?? controlFor(form, member || "prompt");
  return controlFor(form, param);
}

function controlFor(part, param) {
  const isOwn = (field) => (field.closest(".scene") ?? form) === part;
  const isBlamed = (field) => field.dataset.param.split(" ").some((name) => `${param}.`.startsWith(`${name}.`));
  return [...part.querySelectorAll("[data-param]")].filter(isOwn).find(isBlamed)?.querySelector("input, select, textarea");
}

/** Show an error under the field that the farm blames, or else above the button. */
function complain(error) {
  const notice = form.querySelector("#complaint");
  const control = error.control ?? blamedControl(error.param);
  notice.textContent = error.message;
  notice.hidden = false;
  if (control) {
    const message = error.message.replace(`${error.param}: `, "");
    notice.textContent = PLAINER_WORDS.reduce((text, [words, plainer]) => text.replace(words, plainer), message);
    const field = control.closest("[data-param], .scene");
    field.classList.add("invalid");
    field.closest("details")?.setAttribute("open", "");
    field.after(notice);
    control.focus();
  }
  notice.scrollIntoView({ block: "nearest" });
}

async function submit() {
  idempotencyKey ??= randomKey();
  const headers = { "Idempotency-Key": idempotencyKey };
  try {
    await Promise.all([...form.querySelectorAll(".drop")].map(upload));
  } finally {
    saveDraft();
  }
  const job = await call("POST", "jobs", { body: new URLSearchParams(new FormData(form)), headers });
  location.assign(new URL(`jobs/${job.id}`, document.baseURI));
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const button = form.querySelector(".primary");
  if (button.disabled) return;
  form.querySelector(".invalid")?.classList.remove("invalid");
  button.parentNode.before(Object.assign(form.querySelector("#complaint"), { hidden: true }));
  Object.assign(button, { disabled: true, textContent: "Sending…" });
  await submit().catch(complain);
  Object.assign(button, { disabled: false, textContent: "Render" });
});

form.addEventListener("input", onChange);

form.addEventListener("change", ({ target }) => {
  onChange();
  if (target.name === "model") showModel(target.value).catch((error) => toast(error.message));
  if (target.type === "file" && target.files.length) {
    attach(target.closest(".drop"), target.files[0]);
    target.value = ""; // or choosing the same file again would be no change
  }
});

form.addEventListener("click", ({ target }) => {
  const button = target.closest("button[type=button]");
  if (!button) return;
  onChange();
  const drop = button.closest(".drop");
  if (drop) {
    showAttachment(drop, null);
    drop.querySelector("[type=file]").focus();
  } else if (button.id === "add-scene") {
    addScene().querySelector("textarea").focus();
  } else if (button.dataset.does === "raise") {
    const scenes = [...form.querySelectorAll(".scene")];
    const scene = button.closest(".scene");
    scenes[scenes.indexOf(scene) - 1]?.before(scene);
    button.focus();
  } else {
    button.closest(".scene").remove();
    form.querySelector("#add-scene").focus();
  }
});

form.addEventListener("keydown", ({ key, ctrlKey, metaKey }) => {
  if (key === "Enter" && (ctrlKey || metaKey)) form.requestSubmit();
});

for (const type of ["dragover", "dragleave", "drop"]) {
  form.addEventListener(type, (event) => {
    const drop = event.target.closest?.(".drop");
    if (!drop) return;
    event.preventDefault();
    drop.classList.toggle("over", type === "dragover");
    if (type !== "drop" || !event.dataTransfer.files.length) return;
    attach(drop, event.dataTransfer.files[0]);
    onChange();
  });
}

addEventListener("pageshow", () => (idempotencyKey = undefined));
addEventListener("beforeunload", () => saveDraft());
restoreDraft();
