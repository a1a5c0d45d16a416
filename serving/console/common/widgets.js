// The parts that several views are made of.

import { reworded } from "./advice.js";
import { h, replace } from "./dom.js";
import { tracebackLink } from "./tracebacks.js";

const TONES = {
  good: ["Running", "succeeded", "passed", "done"],
  bad: ["Error", "failed", "refused", "denied"],
  busy: [
    "Loading",
    "Loaded",
    "Preheating",
    "Cleaning",
    "Exiting",
    "in_progress",
    "rolled_back",
    "running",
    "interrupted",
  ],
  trial: ["canary", "shadow", "probation"],
};

// The errors whose cause a worker has written to its log, and how to find that.
const LOGGED = { model_error: "request", worker_crashed: "crash" };

export function badge(word, tone = Object.keys(TONES).find((key) => TONES[key].includes(word))) {
  return h(`span.badge.${tone ?? "plain"}`, word.replaceAll("_", " "));
}

/** An error, or its text, with the way out in the page's own terms. */
export function problem(error, ...more) {
  const link = error.code in LOGGED && error.logged && tracebackLink(LOGGED[error.code], error.logged);
  return h("p.problem", { role: "alert" }, reworded(error.message ?? error), link, more);
}

export const card = (title, ...content) =>
  h("section.card", { "data-key": [title].flat()[0] }, title && h("h2", title), content);
export const warning = (...message) => h("p.warning", message);
export const field = (label, input, hint) =>
  h("label.field", h("span", label), input, hint && h("small", hint));
export const choice = (label, attributes) => h("label.choice", h("input", attributes), label);
/** A description from the API's schema, which has code in backticks. */
export const prose = (text = "") =>
  text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));
export const code = (text, label) => h("pre", { tabindex: 0, role: "group", "aria-label": label }, text);

export function head(columns) {
  const cells = columns.map((name) => (name ? h("th", { scope: "col" }, name) : h("td")));
  return h("thead", h("tr", cells));
}

/**
 * On a narrow screen, each row becomes a block whose cells repeat their column's name. `keys` tell the rows
 * apart, where their first cells do not.
 */
export function table(columns, rows, keys = rows.map(([first]) => first.textContent ?? first)) {
  const cells = (row) => row.map((cell, index) => h("td", { "data-column": columns[index] }, cell));
  return h(
    "table.rows",
    head(columns),
    h(
      "tbody",
      rows.map((row, index) => h("tr", { "data-key": keys[index] }, cells(row))),
    ),
  );
}

/** A small table that keeps its columns on a narrow screen. Each row begins with its name. */
export function sides(columns, rows) {
  const row = ([name, ...cells]) =>
    h(
      "tr",
      h("th", { scope: "row" }, name),
      cells.map((cell) => h("td", cell)),
    );
  return h("table.sides", head(columns), h("tbody", rows.map(row)));
}

/** A box for what may be long, which the keyboard can scroll too. */
export const scrolling = (label, content) =>
  h("div.scroll", { tabindex: 0, role: "group", "aria-label": label }, content);

export function facts(entries) {
  const known = Object.entries(entries).filter(([, value]) => value != null && value !== "");
  return h(
    "dl.facts",
    known.map(([name, value]) => h("div", h("dt", name), h("dd", value))),
  );
}

export function command(text, label = "Command") {
  const block = code(text, label);
  async function copy() {
    getSelection().selectAllChildren(block); // Plain HTTP has no clipboard, but Ctrl-C then works.
    await navigator.clipboard?.writeText(text);
    notify(navigator.clipboard ? "Copied." : "Selected. Press Ctrl-C to copy it.");
  }
  return h("div.command", block, button("Copy", copy));
}

/** Have the browser save a blob as a file. */
export function saveAs(name, blob) {
  const href = URL.createObjectURL(blob);
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** For a change that takes the strategy `replace`. */
export const unloadFirstChoice = () =>
  choice("Unload the old version first, as two do not fit", { type: "checkbox", name: "unloadsFirst" });

export function dropZone(take, ...content) {
  const hover = (isOver) => zone.classList.toggle("over", isOver);
  function ondrop(event) {
    hover(false);
    if (event.dataTransfer.files.length) take(event.dataTransfer);
  }
  const zone = h(
    "div.drop",
    { ondrop, ondragover: () => void hover(true), ondragleave: () => void hover(false) },
    content,
  );
  return zone;
}

/** A file picker whose `chosen` gives each file with its content as a data: URL. */
export function filesInput(attributes) {
  let chosen = [];
  async function onchange() {
    const files = [...node.files];
    chosen = [];
    node.setCustomValidity("The file is still being read.");
    try {
      chosen = await Promise.all(files.map(async (file) => ({ file, url: await dataUrl(file) })));
      node.setCustomValidity("");
    } catch {
      node.setCustomValidity("The file cannot be read.");
    }
    node.dispatchEvent(new Event("input", { bubbles: true }));
  }
  function clear() {
    node.value = "";
    chosen = [];
  }
  const node = h("input", { type: "file", onchange, ...attributes });
  return { node, chosen: () => chosen, clear };
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
}

/** The object or the array that was typed into the field called `name`. */
export function parsed(text, name, kind = Object) {
  let value;
  try {
    value = JSON.parse(text);
  } catch (error) {
    throw new Error(`${name} is not valid JSON: ${error.message}`);
  }
  if (value === null || Object.getPrototypeOf(value) !== kind.prototype)
    throw new Error(`${name} must be a JSON ${kind === Array ? "list, in brackets" : "object, in braces"}.`);
  return value;
}

let fading;

/** Good news fades. Bad news stays until it is dismissed. */
export function notify(message, isBad = false) {
  const place = document.getElementById("notice");
  const clear = () => replace(place);
  clearTimeout(fading);
  if (!isBad) fading = setTimeout(clear, 6000);
  const dismiss = isBad && h("button", { onclick: clear }, "Dismiss");
  replace(place, h(isBad ? "p.bad" : "p", h("span", message), dismiss));
}

const running = new WeakSet();

/** Ignores a second press while the first is at work. Disabling the control would drop the focus. */
async function once(control, action, report) {
  if (running.has(control)) return;
  running.add(control);
  control.ariaBusy = "true";
  try {
    await action();
  } catch (error) {
    if (error.name !== "AbortError") report(error);
  } finally {
    running.delete(control);
    control.ariaBusy = null;
  }
}

export function button(label, action, { kind = "plain", ...attributes } = {}) {
  const onclick = (event) =>
    once(event.currentTarget, action, (error) => notify(reworded(error.message), true));
  return h(`button.${kind}`, { type: "button", "data-key": kind, onclick, ...attributes }, label);
}

/** `submit` gets the form's elements, and the button pressed. What it throws is shown at the form's end. */
export function form(submit, ...content) {
  const failure = h("div.failure");
  function report(error) {
    if (node.isConnected) replace(failure, problem(labelled(error, node)));
    else notify(reworded(error.message), true); // Its dialog or its view was left meanwhile.
  }
  function onsubmit(event) {
    event.preventDefault();
    replace(failure);
    once(node, () => submit(node.elements, event.submitter), report);
  }
  const node = h("form", { onsubmit, autocomplete: "off" }, content, failure);
  return node;
}

/** An error about one of a form's fields begins with the field's label, and not with the API's key. */
function labelled(error, { elements }) {
  const label = elements.namedItem(error.param?.split(".")[0])?.labels?.[0]?.querySelector("span");
  const start = `${error.param}: `;
  if (label && error.message.startsWith(start))
    error.message = `${label.textContent}: ${error.message.slice(start.length)}`;
  return error;
}
