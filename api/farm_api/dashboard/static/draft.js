// Keeps what the form holds in the page's history entry. So Back, a reload, signing in again and choosing another
// model all bring it back, and a link to the form starts afresh. The browser's own restoring is off.

import { attachmentOf, showAttachment } from "./files.js";

const form = document.getElementById("create");

export function addScene() {
  const button = form.querySelector("#add-scene");
  button.before(form.querySelector("template").content.cloneNode(true));
  return button.previousElementSibling;
}

/** The controls of a scene; or, of the form, those that are in no scene. */
function controlsOf(part) {
  const isOwn = (control) => control.closest(".scene, form") === part && !["model", "reuse"].includes(control.name);
  return [...part.querySelectorAll("[name]")].filter(isOwn);
}

/** What a scene, or the rest of the form, holds: by each control's name. */
function readValues(part) {
  const values = {};
  for (const control of controlsOf(part)) {
    const drop = control.closest(".drop");
    if (drop) values[control.name] = attachmentOf(drop);
    else if (control.type === "checkbox") values[control.name] = control.checked;
    else if (control.type !== "radio" || control.checked) values[control.name] = control.value;
  }
  return values;
}

function writeValues(part, values) {
  for (const control of controlsOf(part)) {
    if (control.name in values) writeValue(control, values[control.name]);
    const details = control.closest("details");
    if (details && (control.value || control.closest(".filled"))) details.open = true; // nothing is sent unseen
  }
}

function writeValue(control, value) {
  const drop = control.closest(".drop");
  if (drop) showAttachment(drop, value);
  else if (control.type === "checkbox") control.checked = value;
  else if (control.type === "radio") control.checked = control.value === value;
  else control.value = value;
  if (control.selectedIndex === -1) control.selectedIndex = 0; // this model has no such choice
}

/** Fields that this model's form lacks stay in the draft, for when the other model is chosen again. */
export function saveDraft(address = location.href) {
  const draft = { ...history.state?.draft };
  draft.values = { ...draft.values, ...readValues(form) };
  if (form.querySelector("template")) draft.scenes = [...form.querySelectorAll(".scene")].map(readValues);
  history.replaceState({ draft }, "", address);
}

export function restoreDraft() {
  const draft = history.state?.draft;
  if (!draft) return;
  writeValues(form, draft.values);
  if (!draft.scenes || !form.querySelector("template")) return;
  for (const scene of form.querySelectorAll(".scene")) scene.remove();
  for (const values of draft.scenes) writeValues(addScene(), values);
}
