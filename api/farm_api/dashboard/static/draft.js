// Keeps what the form holds in the page's history entry. So Back, a reload, signing in again and choosing another
// model all bring it back, and a link to the form starts afresh. The browser's own restoring is off.

import { attachmentOf, showAttachment } from "./files.js";

const form = document.getElementById("create");
const isPlain = (control) => control.name && control.name !== "model" && !control.closest(".scene, .drop");
const plainControls = () => [...form.elements].filter(isPlain);
const sceneControls = (scene) => [...scene.querySelectorAll("[name]")];

export function addScene() {
  const button = form.querySelector("#add-scene");
  button.before(form.querySelector("template").content.cloneNode(true));
  return button.previousElementSibling;
}

/** Fields that this model's form lacks stay in the draft, for when the other model is chosen again. */
export function saveDraft(address = location.href) {
  const draft = { values: {}, attachments: {}, ...history.state?.draft };
  for (const control of plainControls()) {
    if (control.type === "checkbox") draft.values[control.name] = control.checked;
    else if (control.type !== "radio" || control.checked) draft.values[control.name] = control.value;
  }
  for (const drop of form.querySelectorAll(".drop")) draft.attachments[drop.id] = attachmentOf(drop);
  if (form.querySelector("template")) {
    draft.scenes = [...form.querySelectorAll(".scene")].map((scene) => sceneControls(scene).map(({ value }) => value));
  }
  history.replaceState({ draft }, "", address);
}

export function restoreDraft() {
  const draft = history.state?.draft;
  if (!draft) return;
  for (const control of plainControls()) {
    if (control.name in draft.values) restoreValue(control, draft.values[control.name]);
  }
  for (const drop of form.querySelectorAll(".drop")) {
    if (drop.id in draft.attachments) showAttachment(drop, draft.attachments[drop.id]);
  }
  if (draft.scenes && form.querySelector("template")) restoreScenes(draft.scenes);
  for (const details of form.querySelectorAll("details")) {
    details.open ||= [...details.querySelectorAll("[name]")].some(({ value }) => value); // nothing is sent unseen
  }
}

function restoreValue(control, value) {
  if (control.type === "checkbox") control.checked = value;
  else if (control.type === "radio") control.checked = control.value === value;
  else control.value = value;
  if (control.selectedIndex === -1) control.selectedIndex = 0; // this model has no such choice
}

function restoreScenes(scenes) {
  for (const scene of form.querySelectorAll(".scene")) scene.remove();
  for (const values of scenes) sceneControls(addScene()).forEach((control, index) => (control.value = values[index]));
}
