// The server's chat models: keeps their list current, and lets the user choose one.

import { call, Problem, WRONG_KEY } from "./api.js";
import { changeChat } from "./chats.js";
import { currentChat } from "./current.js";
import { addView, element, page, redraw, setText } from "./dom.js";
import * as storage from "./storage.js";

/** @typedef {{ id: string, context: number | undefined, isLoaded: boolean, canSee: boolean }} Model */

const REFRESH_MS = 15_000;
const RECONNECT_MS = 3000;
const TIMEOUT_MS = 20_000;

/** Tells of each list that arrives, with the event `listed`. */
export const modelEvents = new EventTarget();

/** @type {Model[]} */
let models = [];

/** @type {Problem | undefined} */
let problem;

/** The last request for the list. @type {Promise<Model[]> | undefined} */
let latest;

let timer = 0;

/** @returns {Problem | undefined} Why no model can answer now. */
export function modelProblem() {
  return problem;
}

/**
 * @param {string | undefined} id
 * @returns {Model | undefined}
 */
export function findModel(id) {
  return models.find((model) => model.id === id);
}

/**
 * @param {string | undefined} wanted A chat's own model.
 * @returns {Model | undefined} That one, or else the user's last choice, or else the server's default.
 */
export function modelFor(wanted) {
  return findModel(wanted) ?? findModel(storage.get("model")) ?? models[0];
}

/** @returns {Promise<Model[]>} */
async function fetchModels() {
  const response = await call("v1/models", { signal: AbortSignal.timeout(TIMEOUT_MS) });
  const { data } = await response.json();
  const chatModels = data.filter((model) => model.features.includes("completion"));
  return chatModels.map((model) => ({
    id: model.id,
    context: model.max_model_len,
    isLoaded: (model.status?.value ?? "loaded") === "loaded",
    canSee: model.features.includes("vision"),
  }));
}

/** @returns {Promise<void>} It never fails: the old list stays, and `modelProblem` says why. */
export async function refreshModels() {
  latest = fetchModels();
  // An answer that a later request has overtaken may be out of date.
  let request;
  let outcome;
  while (request !== latest) {
    request = latest;
    [outcome] = await Promise.allSettled([request]);
  }
  if (outcome.status === "fulfilled") {
    models = outcome.value;
    problem = models.length ? undefined : new Problem("The server has no model that can chat. Get one with “tokenmill pull”.");
    modelEvents.dispatchEvent(new Event("listed"));
  } else {
    problem = outcome.reason instanceof Problem ? outcome.reason : new Problem("The server's list of models cannot be read.");
  }
  const isDown = outcome.status === "rejected" && problem.code !== WRONG_KEY;
  clearTimeout(timer);
  timer = setTimeout(refreshIfVisible, isDown ? RECONNECT_MS : REFRESH_MS);
  redraw();
}

function refreshIfVisible() {
  if (!document.hidden) refreshModels();
}

/** @returns {HTMLElement[]} The entries of the menu, in groups unless every model is loaded. */
function menuEntries() {
  const options = (some) => some.map((model) => new Option(model.id, model.id));
  if (models.every((model) => model.isLoaded)) return options(models);
  const groups = [
    element("optgroup", { label: "Loaded" }, options(models.filter((model) => model.isLoaded))),
    element("optgroup", { label: "Loads when you send" }, options(models.filter((model) => !model.isLoaded))),
  ];
  return groups.filter((group) => group.children.length);
}

/** The list that the menu shows, as JSON. Changing a menu that is open would move its highlight. */
let drawnList = "";
let drawnChoice;

function draw() {
  const wanted = currentChat()?.model;
  const model = modelFor(wanted);
  const list = JSON.stringify(models);
  if (list !== drawnList) page.model.replaceChildren(...menuEntries());
  if (list !== drawnList || model?.id !== drawnChoice) page.model.value = model?.id ?? "";
  drawnList = list;
  drawnChoice = model?.id;

  setText(page.modelName, model?.id ?? wanted ?? "No model");
  page.modelLight.classList.toggle("on", Boolean(model?.isLoaded && !problem));
  const isReplaced = Boolean(wanted && model && model.id !== wanted);
  page.replaced.hidden = !isReplaced;
  setText(page.replaced, isReplaced ? `The server no longer has ${wanted}, so ${model.id} will answer.` : "");
}

export function startModels() {
  page.model.addEventListener("change", () => {
    const model = page.model.value;
    storage.set("model", model);
    changeChat(currentChat()?.id, { model });
  });
  page.model.addEventListener("focus", refreshModels);
  addEventListener("focus", refreshModels);
  document.addEventListener("visibilitychange", refreshIfVisible);
  addView(draw);
  refreshModels();
}
