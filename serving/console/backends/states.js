// How a backend is doing, in badges.

import { h } from "../common/dom.js";
import { count, number } from "../common/format.js";
import { badge } from "../common/widgets.js";
import { latestChange } from "../switching/last_change.js";
import { latestOutcomes } from "./metrics.js";

const WARNING_ERROR_RATE = 0.05;
const CRITICAL_ERROR_RATE = 0.5;
const MIN_INVALID_INPUTS = 5; // Someone who tries a model out sends a few.

/** Running is green only while nothing is known against it. `problem` is the one that /health gives. */
export function states(backend, problem) {
  const { id, state, ready, rollout } = backend;
  const isAsleep = state === "Cleaned" && ready && rollout.status !== "in_progress";
  const failures = failing(latestOutcomes(id));
  const isStuck = state !== "Error" && problem;
  const { status, kind } = latestChange(backend);
  return h(
    "span.badges",
    state === "Running" && (failures || isStuck) ? badge(state, "plain") : badge(state),
    isAsleep && badge("asleep"),
    failures,
    isStuck && h("span.badge.bad", { title: problem }, "not answering"),
    rollout.trial && badge(rollout.trial.mode),
    status === "failed" &&
      h("a.badge.busy", { href: `#/backends/${id}/switch` }, `${kind ?? "trial"} failed`),
  );
}

function failing({ all, errors, commonestError }) {
  const isCallersFault = commonestError === "invalid_input";
  if (errors < Math.max(WARNING_ERROR_RATE * all, isCallersFault ? MIN_INVALID_INPUTS : 1)) return null;
  const title = `${number(errors)} of the last ${count(all, "request")} failed, most often with ${commonestError}`;
  const tone = isCallersFault || errors < CRITICAL_ERROR_RATE * all ? "busy" : "bad";
  const word = isCallersFault ? "invalid" : "failing";
  return h(`span.badge.${tone}`, { title }, `${Math.round((100 * errors) / all)}% ${word}`);
}
