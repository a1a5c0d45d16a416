// One backend: its heading, and a tab under it.

import { call, get, path } from "../common/api.js";
import { ask } from "../common/dialogs.js";
import { h, patch, replace } from "../common/dom.js";
import { ref } from "../common/format.js";
import { button, problem, unloadFirstChoice } from "../common/widgets.js";
import { switchTab } from "../switching/switching.js";
import { tryTab } from "../trying/trying.js";
import { logsTab } from "./logs.js";
import { overviewTab } from "./overview.js";
import { settingsTab } from "./settings.js";
import { states } from "./states.js";

// A tab gives `{node, update, showsEvents}`. `update` gets each new status, and the events if it shows them.
const TABS = new Map([
  ["overview", ["Overview", overviewTab]],
  ["switch", ["Switch", switchTab]],
  ["try", ["Try it", tryTab]],
  ["settings", ["Settings", settingsTab]],
  ["logs", ["Logs", logsTab]],
]);

export function backendView(id, wanted, signal) {
  const name = TABS.has(wanted) ? wanted : "overview";
  const tab = TABS.get(name)[1](id, signal);
  const [summary, actions] = [h("div.summary"), h("div.actions")];
  const [missing, body] = [h("div"), h("div.stack", tab.node)];
  const links = [...TABS].map(([key, [label]]) =>
    h("a", { href: `#/backends/${id}/${key}`, "aria-current": key === name && "page" }, label),
  );
  async function refresh() {
    let backend, events;
    try {
      // The events come first, or a change could be shown beside the status, and the buttons, from before it.
      if (tab.showsEvents) ({ events } = await get(`${path("backends", id, "events")}?reports=false`));
      backend = await get(path("backends", id));
    } catch (error) {
      if (!["backend_not_found", "not_found"].includes(error.code)) throw error;
      patch(summary);
      patch(actions);
      body.hidden = true;
      return patch(missing, problem(error));
    }
    replace(missing);
    body.hidden = false;
    patch(summary, states(backend), h("span.muted", ref(backend.model)));
    patch(
      actions,
      button("Restart", () => restart(backend)),
      button("Stop", () => stop(backend)),
    );
    await tab.update(backend, events);
  }
  const heading = h("div.heading", h("h1", id), summary, actions);
  return {
    title: id,
    node: [heading, h("nav.tabs", { "aria-label": "Backend" }, links), missing, body],
    refresh,
    every: 700,
  };
}

/** The versions that a restart or a stop would reach. */
function versionsOf(shown) {
  const describe = ({ model, candidate }) => [model, candidate].map((each) => [ref(each), each?.digest]);
  return { name: shown.id, shown, read: () => get(path("backends", shown.id)), describe };
}

function restart(backend) {
  const { id, model } = backend;
  function submit({ reason, unloadsFirst }) {
    const body = { reason: reason.value, strategy: unloadsFirst.checked ? "replace" : null };
    return call("POST", `${path("backends", id, "restart")}?wait=false`, body);
  }
  ask(
    { title: `Restart ${id}?`, verb: "Restart", subject: versionsOf(backend), submit },
    h("p", `The workers of ${ref(model) ?? id} are replaced. No request is lost.`),
    unloadFirstChoice(),
  );
}

function stop(backend) {
  const { id, model, candidate } = backend;
  async function submit({ reason }) {
    await call("DELETE", path("backends", id), { reason: reason.value });
    location.hash = "#/backends";
  }
  const versions = [...new Set([model, candidate].filter(Boolean).map(ref))].join(" and ");
  ask(
    { title: `Stop ${id}?`, verb: "Stop", isDangerous: true, subject: versionsOf(backend), submit },
    h("p", versions && `It runs ${versions}. `, "It finishes its requests, and then answers no more."),
    h(
      "p",
      "Its settings, policy, evaluation set and history go, and its queued jobs fail. Its versions stay.",
    ),
  );
}
