// Submits a form, and shows a refusal at the field that it is about.

const PLAINER_WORDS = [
  [/^(Input|String|Value) should /, "It should "],
  [/^Field required$/, "Fill this in."],
  [/ a valid integer.*/, " a whole number"],
];

/** Call `send` for each submission, one at a time. The form has a primary button, with `#complaint` above it. */
export function onSubmit(form, send) {
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const button = form.querySelector(".primary");
    if (button.disabled) return;
    const label = button.textContent;
    form.querySelector(".invalid")?.classList.remove("invalid");
    button.parentNode.before(Object.assign(form.querySelector("#complaint"), { hidden: true }));
    Object.assign(button, { disabled: true, textContent: "Sending…" });
    await send().catch((error) => complain(form, error));
    Object.assign(button, { disabled: false, textContent: label });
  });
}

/** The control that an error's `param` names. The first scene's are the main prompt, its seconds, and `first.FIELD`. */
function blamedControl(form, param) {
  const [, number, member] = param?.match(/^scenes\.(\d+)\.?(\w*)/) ?? [];
  const scene = form.querySelectorAll(".scene")[number - 1];
  if (scene) return controlFor(scene, member) ?? scene.querySelector(`[name$="[${member}]"]`) ?? scene.querySelector("[name]");
  if (number) return controlFor(form, `first.${member}`) ?? controlFor(form, member || "prompt");
  return controlFor(form, param);
}

function controlFor(part, param) {
  const isOwn = (field) => field.closest(".scene, form") === part;
  const isBlamed = (field) => field.dataset.param.split(" ").some((name) => `${param}.`.startsWith(`${name}.`));
  return [...part.querySelectorAll("[data-param]")].filter(isOwn).find(isBlamed)?.querySelector("input, select, textarea");
}

/** Show an error under the field that the farm blames, or else above the button. */
function complain(form, error) {
  const notice = form.querySelector("#complaint");
  const control = error.control ?? blamedControl(form, error.param);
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
