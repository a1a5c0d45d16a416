// One backend: its heading, and a tab under it.

import { call, get, path } from "../common/api.js";
import { states } from "./backends.js";
import { h, patch, replace } from "../common/dom.js";
import { ref } from "../common/format.js";
import { logsTab } from "./logs.js";
import { overviewTab } from "./overview.js";
import { switchTab } from "../switching/switching.js";
import { tryTab } from "../trying/trying.js";
import { ask, button, problem } from "../common/widgets.js";

// A tab gives `{node, update, showsEvents}`. `update` gets each new status, and the events if it shows them.
const TABS = new Map([
  ["overview", ["Overview", overviewTab]],
  ["switch", ["Switch", switchTab]],
  ["try", ["Try it", tryTab]],
  ["logs", ["Logs", logsTab]],
]);

export function backendView(id, wanted, signal) {
  const name = TABS.has(wanted) ? wanted : "overview";
  const tab = TABS.get(name)[1](id, signal);
  const [summary, missing, body] = [h("div.summary"), h("div"), h("div.stack", tab.node)];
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
      body.hidden = true;
      return patch(missing, problem(error.message));
    }
    replace(missing);
    body.hidden = false;
    patch(summary, states(backend), h("span.muted", ref(backend.model)));
    await tab.update(backend, events);
  }
  const actions = h(
    "div.actions",
    button("Restart", () => restart(id)),
    button("Stop", () => stop(id)),
  );
  const heading = h("div.heading", h("h1", id), summary, actions);
  return {
    title: id,
    node: [heading, h("nav.tabs", { "aria-label": "Backend" }, links), missing, body],
    refresh,
    every: 700,
  };
}

function restart(id) {
  const submit = () => call("POST", `${path("backends", id, "restart")}?wait=false`, {});
  ask(
    { title: `Restart ${id}?`, verb: "Restart", submit },
    h("p", "Its workers are replaced. No request is lost."),
  );
}

function stop(id) {
  async function submit() {
    await call("DELETE", path("backends", id));
    location.hash = "#/backends";
  }
  const warning =
    "It finishes its requests, and then answers no more. Its settings and history go; its versions stay.";
  ask({ title: `Stop ${id}?`, verb: "Stop", isDangerous: true, submit }, h("p", warning));
}
