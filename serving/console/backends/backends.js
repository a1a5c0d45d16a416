// Every backend at a glance, or how to get the first.

import { base, get, path, token } from "../common/api.js";
import { sparkline } from "./charts.js";
import { h, patch } from "../common/dom.js";
import { duration, memory, number, quoted, ref } from "../common/format.js";
import { importer } from "../models/importing.js";
import { history } from "./metrics.js";
import { serve } from "../models/serving.js";
import { states } from "./states.js";
import { card, command, notify, table } from "../common/widgets.js";

const COLUMNS = ["Backend", "State", "Version", "Device", "Workers", "Memory", "Requests", "Latency"];

export function backendsView() {
  const [list, stored] = [h("div.stack"), h("p")];
  const empty = h("div.stack", { hidden: true }, firstSteps(stored));
  async function refresh() {
    const [{ backends }, health] = await Promise.all([get(path("backends")), get("health")]);
    const problems = new Map(health.backends.map(({ id, problem }) => [id, problem]));
    const rows = backends.map((backend) => row(backend, problems.get(backend.id)));
    patch(
      list,
      rows.length > 0 && card(null, table(COLUMNS, rows)),
      health.memory && budgetCard(health.memory),
    );
    if (!backends.length) {
      const { models } = await get(path("models"));
      const link = h("a", { href: "#/models" }, `one of the ${models.length} stored version(s)`);
      patch(stored, models.length ? ["Serve ", link, ", or add another."] : "No model is here yet.");
    }
    empty.hidden = backends.length > 0;
  }
  return { title: "Backends", node: [h("h1", "Backends"), list, empty], refresh };
}

function row(backend, problem) {
  const held = backend.workers.reduce((sum, worker) => sum + worker.memory, 0);
  const points = history(backend.id);
  const { requests, mean } = points.at(-1) ?? {};
  return [
    h("a.name", { href: `#/backends/${backend.id}` }, backend.id),
    states(backend, problem),
    ref(backend.model) ?? "–",
    backend.device ?? "–",
    backend.workers.length,
    held ? memory(held) : "–",
    h("span.rate", sparkline(points), requests == null ? "–" : `${number(requests)}/s`),
    mean == null ? "–" : duration(mean),
  ];
}

function budgetCard({ budget, used }) {
  const label = `${memory(used)} of ${memory(budget)}`;
  return card(
    "Memory budget",
    h("div.upload", h("span", label), h("meter", { value: used, max: budget, "aria-label": label })),
  );
}

async function offerToServe(version) {
  try {
    await serve(version);
  } catch (error) {
    const fault = `${ref(version)} is stored, but the dialog to serve it did not open.`;
    notify(`${fault} ${error.message} Press Serve under Models to try again.`, true);
  }
}

function firstSteps(stored) {
  const url = base === "http://127.0.0.1:8080/" ? "" : ` --url ${quoted(base.slice(0, -1))}`;
  return [
    card("Serve your first model", stored, importer(offerToServe)),
    card(
      "Or from a terminal",
      h(
        "p",
        "This one downloads a small sentiment model. A folder or a file of your own works in its place.",
      ),
      command(`modelbay start reviews hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english${url}`),
      token.get() && h("small", "Set MODELBAY_TOKEN there first."),
    ),
  ];
}
