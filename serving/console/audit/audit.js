// The audit trail: who changed what, and why.

import { reworded } from "../common/advice.js";
import { path } from "../common/api.js";
import { tell } from "../common/dialogs.js";
import { h } from "../common/dom.js";
import { json, shortDigest, time } from "../common/format.js";
import { listing } from "../common/listing.js";
import { badge, button, code, facts, field, table } from "../common/widgets.js";
import { trialReport } from "../switching/reports.js";
import { checkReports } from "../switching/switching.js";

const COLUMNS = ["Time", "Actor", "Action", "Target", "Outcome", "Reason", ""];

export function auditView() {
  const controls = [
    field("Backend, model or key", h("input", { type: "search", name: "target", placeholder: "Any" })),
    field("Actor", h("input", { type: "search", name: "actor", placeholder: "Anyone" })),
  ];
  const { node, refresh } = listing(path("audit"), controls, draw);
  return { title: "Audit trail", node: [h("h1", "Audit trail"), node], refresh, every: 3000 };
}

function draw({ entries }, { target, actor }) {
  if (!entries.length)
    return h(
      "p.muted",
      target || actor ? "No entry has exactly that name." : "Nothing has been changed yet.",
    );
  const keys = entries.map(({ id }) => id);
  return table(COLUMNS, entries.map(row), keys);
}

function row(entry) {
  const { id, actor, action, target, model, outcome, reason } = entry;
  return [
    h("time", { datetime: entry.time }, time(entry.time)),
    actor,
    action.replaceAll("_", " "),
    h("div.lines", h("span", target || "–"), model !== target && h("small", model)),
    badge(outcome),
    reason ?? "–",
    h(
      "div.actions",
      button("Details", () => showEntry(entry), { "aria-label": `Details of entry ${id}` }),
    ),
  ];
}

function showEntry({ id, request, report, message, ...entry }) {
  tell(
    `Entry ${id}: ${entry.action.replaceAll("_", " ")} ${entry.target}`,
    facts({
      Time: new Date(entry.time).toLocaleString(),
      Actor: entry.actor,
      Outcome: badge(entry.outcome),
      Version: entry.model,
      Digest: entry.digest && h("code", { title: entry.digest }, shortDigest(entry.digest)),
      "Request id": entry.request_id,
    }),
    entry.reason && [h("h3", "The actor's reason"), h("p.text", entry.reason)],
    message && [h("h3", "The server's answer"), h("p.text", reworded(message, "skip the checks"))],
    Object.keys(request ?? {}).length > 0 && [h("h3", "Request"), code(json(request), "Request")],
    report && [checkReports({ ...report, reason: message }), report.trial && trialReport(report.trial)],
  );
}
