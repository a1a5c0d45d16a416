// What a replay and a trial have found, and the parts that every report shares.

import { h } from "../common/dom.js";
import { duration, number, percent } from "../common/format.js";
import { badge, card, facts, scrolling, sides, table, warning } from "../common/widgets.js";

export const VERSIONS = ["Old version", "New version"];

/** A report's reason, unless the `outcome` that is shown above it has already given it. */
export const reasonBeyond = (outcome, reason) =>
  reason && !outcome?.includes(reason.slice(0, -1)) && h("p", reason);

/** Inputs with both versions' answers. `rows` are the first of `total`, and begin with a name and an input. */
export function answerTable(title, columns, rows, total = rows.length) {
  if (!rows.length) return null;
  return h(
    "div.answers",
    { "data-key": title },
    h("h3", title),
    scrolling(title, table([...columns, ...VERSIONS], rows)),
    total > rows.length && h("small", `and ${number(total - rows.length)} more`),
  );
}

export function trialReport({ mode, old, new: young, ...trial }) {
  const ms = (value) => (value == null ? "–" : duration(value));
  const row = (name, read) => [name, read(old), read(young)];
  return card(
    "Side by side",
    sides(
      ["", ...VERSIONS],
      [
        row("Version", (side) => side.model),
        row("Requests", (side) => number(side.requests)),
        row("Errors", (side) => number(side.errors)),
        row("Median", (side) => ms(side.median_ms)),
        row("95th percentile", (side) => ms(side.p95_ms)),
      ],
    ),
    facts({
      Agreement: trial.compared
        ? `${percent(trial.agreement)} of ${number(trial.compared)}`
        : mode === "probation"
          ? null
          : "Nothing compared yet",
      "Only the new one failed": trial.failures,
      "Its workers died": trial.deaths ? number(trial.deaths) : null,
      "Lost to overload": trial.overloaded ? `${number(trial.overloaded)}, not held against it` : null,
      ...latencyFacts(trial.timing),
      Share: mode === "canary" ? `${trial.percent}%` : null,
      "Time left": trial.seconds_left == null ? null : `${Math.ceil(trial.seconds_left)} s`,
    }),
    trial.warnings.map((text) => warning(text)),
  );
}

export function replayReport(replay, outcome) {
  const hasFigures = replay.status !== "skipped" || replay.latency_ratio != null;
  const differences = replay.differences.map((each) => [
    each.request,
    each.input,
    each.active,
    each.candidate,
  ]);
  return card(
    ["Replay of recent requests ", badge(replay.status)],
    reasonBeyond(outcome, replay.reason),
    hasFigures &&
      facts({
        Requests: replay.status === "skipped" ? null : replay.requests,
        Agreement: replay.agreement == null ? null : percent(replay.agreement),
        ...latencyFacts(replay.timing, replay.latency_ratio),
      }),
    replay.warnings.map((text) => warning(text)),
    answerTable("Answers that differ", ["Request", "Input"], differences),
  );
}

/** Without a `timing`, in which the versions took turns, there is at most a rough ratio. */
function latencyFacts(timing, roughRatio) {
  if (!timing) return { Latency: roughRatio == null ? null : `About ${number(roughRatio)} times the old` };
  const medians = `${duration(timing.active_ms)} old, ${duration(timing.candidate_ms)} new`;
  return {
    Latency: `${number(timing.ratio)} times the old`,
    [`Median of ${number(timing.requests)} timed`]: medians,
  };
}
