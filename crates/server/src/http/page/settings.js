// The settings: a chat's system prompt and sampling, and the theme. Each is saved as it is changed.

import { changeSettings, currentChat, currentSettings } from "./current.js";
import { addView, page, setText } from "./dom.js";
import * as storage from "./storage.js";

/** Each is named as the request's field that it sets. @type {HTMLInputElement[]} */
const samplingFields = [...page.sampling.elements];

function open() {
  const { system = "", truncate = false, sampling = {} } = currentSettings();
  page.system.value = system;
  page.truncate.checked = truncate;
  for (const field of samplingFields) field.value = sampling[field.name] ?? "";
  setText(page.settingsTitle, currentChat() ? "Settings of this chat" : "Settings of new chats");
  page.settings.showModal();
}

function saveSampling() {
  const given = samplingFields.filter((field) => field.value && field.validity.valid);
  changeSettings({ sampling: Object.fromEntries(given.map((field) => [field.name, field.valueAsNumber])) });
}

function draw() {
  const theme = storage.get("theme") ?? "system";
  document.documentElement.dataset.theme = theme;
  for (const choice of page.theme.elements) choice.checked = choice.value === theme;

  const { system, sampling = {} } = currentSettings();
  page.openSettings.classList.toggle("marked", Boolean(system?.trim() || Object.keys(sampling).length));
}

export function startSettings() {
  page.openSettings.addEventListener("click", open);
  page.system.addEventListener("input", () => changeSettings({ system: page.system.value }));
  page.truncate.addEventListener("change", () => changeSettings({ truncate: page.truncate.checked }));
  page.sampling.addEventListener("input", saveSampling);
  page.theme.addEventListener("change", (event) => storage.set("theme", event.target.value));
  addView(draw);
}
