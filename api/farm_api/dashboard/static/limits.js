// Saves an account's limits.

import { call, toast } from "./api.js";
import { onSubmit } from "./complaints.js";
import { refresh } from "./live.js";

const form = document.getElementById("limits");

onSubmit(form, async () => {
  const limits = [...new FormData(form)].map(([name, text]) => [name, text === "" ? null : Number(text)]);
  await call("PATCH", form.action, { body: JSON.stringify(Object.fromEntries(limits)) });
  toast("Saved.");
  await refresh();
});
