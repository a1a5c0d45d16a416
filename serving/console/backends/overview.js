// What a backend runs, how it is doing, and what has happened to it.

import { charts } from "./charts.js";
import { h, patch } from "../common/dom.js";
import { memory, ref, shortDigest, time } from "../common/format.js";
import { history } from "./metrics.js";
import { badge, button, card, facts, problem, table, warning } from "../common/widgets.js";
import { metadataFacts } from "../models/metadata.js";
import { causeLink, lastErrorLink, latestChange } from "../switching/last_change.js";
import { reworded } from "../common/advice.js";

const FEW = 12;
// The kinds of event that change which version answers.
const CHANGES = ["switch", "canary", "shadow", "promote", "rollback"];

export function overviewTab(id) {
  const node = h("div.stack");
  let showsAll = false;
  function update(backend, events) {
    const more = () => ((showsAll = !showsAll), update(backend, events));
    patch(
      node,
      h("div", backend.last_error && lastError(backend, events)),
      warnings(backend),
      charts(history(id)),
      h(
        "div.columns",
        h("div.stack", about(backend), workers(backend)),
        card(
          "Events",
          h(
            "ol.timeline",
            events
              .slice(showsAll ? 0 : -FEW)
              .toReversed()
              .map(entry),
          ),
          events.length > FEW && button(showsAll ? "Show fewer" : `Show all ${events.length}`, more),
        ),
      ),
    );
  }
  return { node, update, showsEvents: true };
}

function lastError(backend, events) {
  const { state, last_error, model } = backend;
  const change = latestChange(backend);
  const link =
    change.reason === last_error ? causeLink(change, backend, events) : lastErrorLink(backend, events);
  if (state === "Error") return problem(last_error, link);
  const cause = reworded(last_error.replace(/ To switch anyway.*$/, ""));
  return warning(`${cause}\nThe backend stays on ${ref(model)}.`, link);
}

/** Those of the version, and those of its load. A plugin's facts may hold anything under that name. */
function warnings({ model, facts }) {
  const all = [model?.warnings, facts.warnings].filter(Array.isArray).flat();
  const shown = all.map((text) => h("p.warning", String(text)));
  return shown.length > 0 && h("div.stack", { "data-key": "warnings" }, shown);
}

function about({ model, candidate, previous, ...backend }) {
  return card(
    "Model",
    facts({
      Version: ref(model),
      Digest: model && h("code", { title: model.digest }, shortDigest(model.digest)),
      Runtime: [model?.impl, backend.facts.engine && `${backend.facts.engine} engine`]
        .filter(Boolean)
        .join(", "),
      Task: backend.task,
      Device: backend.device && h("span", { title: backend.device_reason }, backend.device),
      Waiting: backend.queue,
      Candidate: ref(candidate),
      "Rolls back to": ref(previous),
    }),
    model && metadataFacts(model),
    h(
      "div.links",
      h("a", { href: `#/audit?target=${backend.id}` }, "Who changed it"),
      h("a", { href: `#/jobs?backend=${backend.id}` }, "Its jobs"),
    ),
  );
}

function workers({ workers }) {
  const rows = workers.map((each) => [
    each.node ? `${each.pid} on ${each.node}` : each.pid,
    badge(each.state),
    each.model,
    each.device ?? "–",
    each.memory == null ? "–" : memory(each.memory),
  ]);
  return card(
    "Workers",
    rows.length ? table(["Process", "State", "Version", "Device", "Memory"], rows) : h("p.muted", "None."),
  );
}

function entry({ time: at, state, reason, kind }) {
  const isChange = state === "Running" && CHANGES.includes(kind);
  const isRefusal = state === "Running" && kind === "refused";
  const isComparison = state === "Running" && kind === "compare";
  const mark = (isChange || isRefusal || isComparison) && kind;
  return h(
    isChange ? "li.change" : isRefusal || state === "Error" ? "li.fault" : "li",
    h("div", h("strong", state), mark && h("span.mark", mark), h("time", { datetime: at }, time(at))),
    h("p", reworded(reason, "skip the checks")),
  );
}
