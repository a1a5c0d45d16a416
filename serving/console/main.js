// Shows the view that the address names, and keeps it up to date.
//
// A view is a function that gives `{title, node, refresh, every}`. `refresh` is called every `every` ms.

import { auditView } from "./audit/audit.js";
import { reworded } from "./common/advice.js";
import { get, path, pause, token } from "./common/api.js";
import { backendView } from "./backends/backend.js";
import { backendsView } from "./backends/backends.js";
import { h, replace } from "./common/dom.js";
import { sample } from "./backends/metrics.js";
import { jobsView } from "./jobs/jobs.js";
import { keysView } from "./keys/keys.js";
import { modelsView } from "./models/models.js";
import { referenceView } from "./reference/reference.js";
import { forgetTyped } from "./trying/state.js";
import { card, field, form } from "./common/widgets.js";

const VIEWS = {
  backends: backendsView,
  models: modelsView,
  jobs: jobsView,
  audit: auditView,
  keys: keysView,
  api: referenceView,
};

const main = document.querySelector("main");
const trouble = document.getElementById("trouble");
const forget = document.getElementById("forget");
let shown = new AbortController();
let isLocked = false;
let firstClicked = null;

function route() {
  const [, section = "", id, tab] = location.hash.split("?")[0].split("/");
  const name = Object.hasOwn(VIEWS, section) ? section : "backends";
  for (const link of document.querySelectorAll("header nav a")) {
    link.ariaCurrent = link.hash === `#/${name}` ? "page" : null;
  }
  if (isLocked && name !== "api") show(tokenView);
  else if (name === "backends" && id) show((signal) => backendView(id, tab, signal));
  else show(VIEWS[name]);
}

async function show(build) {
  shown.abort();
  const { signal } = (shown = new AbortController());
  const { title, node, refresh, every = 1000 } = build(signal);
  const cameByLink = main.contains(document.activeElement);
  document.title = `${title} · modelbay`;
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  forget.hidden = !token.get();
  trouble.hidden = true;
  replace(main, node);
  main.querySelector(cameByLink ? "[type=password], [aria-current]" : "[type=password]")?.focus();
  while (refresh && !signal.aborted) {
    try {
      await refresh();
      if (!signal.aborted) trouble.hidden = true;
    } catch (error) {
      if (signal.aborted) return;
      replace(trouble, `${reworded(error.message)} What is shown may be out of date.`);
      trouble.hidden = false;
    }
    do await pause(every);
    while (document.hidden && !signal.aborted);
  }
}

function tokenView() {
  async function submit({ secret }) {
    token.set(secret.value.trim());
    try {
      await get(path("backends"));
    } catch (error) {
      token.set(null);
      if (error.code === "unauthorized") throw new Error("That token is wrong.");
      throw error.code === "forbidden"
        ? new Error("That token can only predict. Give one with the role read, deploy or admin.")
        : error;
    }
    isLocked = false;
    route();
  }
  const input = { name: "secret", type: "password", required: true, pattern: "\\s*[!-~]+\\s*" };
  const hint = "A key's token, or the server's MODELBAY_TOKEN. It is kept until this tab is closed.";
  const content = form(submit, field("Token", h("input", input), hint), h("button.primary", "Unlock"));
  return { title: "Token", node: h("div.narrow", h("h1", "This server needs a token"), card(null, content)) };
}

function lock() {
  if (isLocked) return;
  isLocked = true;
  token.set(null);
  route();
}

/** The first click may have changed the page, so that the second would press what nobody has aimed at. */
function ignoreStrayDoubleClick(event) {
  const control = event.target.closest("button, a");
  if (event.detail <= 1) firstClicked = control;
  else if (control && control !== firstClicked) {
    event.preventDefault();
    event.stopPropagation();
  }
}

addEventListener("click", ignoreStrayDoubleClick, { capture: true });
addEventListener("hashchange", route);
addEventListener("token-refused", lock);
forget.onclick = () => {
  token.set(null);
  forgetTyped();
  location.reload();
};
// A file that misses the drop zone must not replace the page.
for (const name of ["dragover", "drop"]) {
  addEventListener(name, (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
}
route();
for (; ; await pause(2000)) if (!isLocked) await sample().catch(() => {}); // The view reports any trouble.
