// The form: another model's fields, its buttons, its estimate, and submitting.

import { call, randomKey, read, toast } from "./api.js";
import { onSubmit } from "./complaints.js";
import { addScene, restoreDraft, saveDraft } from "./draft.js";
import { attach, showAttachment, upload } from "./files.js";

const SAVE_MILLISECONDS = 400; // browsers limit how often a page may write to its history

const form = document.getElementById("create");
let idempotencyKey; // lasts until the form changes, so that a second click makes no second job
let saving;

function onChange() {
  idempotencyKey = undefined;
  saving ??= setTimeout(() => {
    saving = undefined;
    saveDraft();
    showEstimate();
  }, SAVE_MILLISECONDS);
}

const formBody = () => new URLSearchParams(new FormData(form));

async function showEstimate() {
  const body = formBody();
  const estimate = await call("POST", "estimate", { body }).catch(() => null); // Render says what is wrong
  if (`${body}` === `${formBody()}`) form.querySelector("#estimate").textContent = estimate?.text ?? "";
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
  showEstimate();
  form.elements.model.focus();
}

async function submit() {
  idempotencyKey ??= randomKey();
  const headers = { "Idempotency-Key": idempotencyKey };
  try {
    await Promise.all([...form.querySelectorAll(".drop")].map(upload));
  } finally {
    saveDraft();
  }
  const job = await call("POST", "jobs", { body: formBody(), headers });
  location.assign(new URL(`jobs/${job.id}`, document.baseURI));
}

onSubmit(form, submit);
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
showEstimate();
