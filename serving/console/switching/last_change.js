// The last change that was asked of a backend: how it went, and how to decide or undo it.

import { reworded } from "../common/advice.js";
import { h } from "../common/dom.js";
import { ref, time } from "../common/format.js";
import { shifted, tracebackLink } from "../common/tracebacks.js";
import { badge, button, card, problem } from "../common/widgets.js";
import { confirmPromotion, confirmRollback, describeRollback } from "./deciding.js";

const MAX_STEPS = 8;
const CRASH_WINDOW = 5000; // In ms, from the last worker's traceback to the backend's Error.
const FAILURE_KINDS = ["refused", "failed"];
const FORCING = { promote: "force it, under Promote", change: "change it again, and skip the checks" };

/** Its last rollout, or its last restart if that came later. */
export function latestChange({ rollout, last_restart }) {
  return last_restart && last_restart.started >= (rollout.started ?? "") ? last_restart : rollout;
}

/** A link to the traceback, unless the version was refused only for its score. */
export function causeLink({ started, evaluation, replay }, { model, workers }, events) {
  const isScore = evaluation?.status === "refused" && evaluation.candidate != null && !evaluation.failed;
  if (isScore && replay?.status !== "refused") return null;
  const isEnd = ({ state, kind }) =>
    FAILURE_KINDS.includes(kind) || (kind === "compare" && state === "Running");
  const end = events.find((event) => event.time >= started && isEnd(event));
  const isRefused = [evaluation, replay].some((check) => check?.status === "refused");
  const span = { since: started, until: end?.time };
  if (!isRefused) return tracebackLink("load", span);
  const serving = workers.filter((worker) => worker.model === ref(model)); // Their errors are clients'.
  return tracebackLink("check", { ...span, ignoredPids: serving.map(({ pid }) => pid).join() });
}

/** A link to the traceback of a backend's last error, which a load or the loss of its workers has caused. */
export function lastErrorLink({ last_error }, events) {
  const index = events.findLastIndex(({ reason }) => reason === last_error);
  if (index < 1) return null;
  const [before, { time: until }] = [events[index - 1], events[index]];
  const since = before.state === "Loading" ? before.time : shifted(until, -CRASH_WINDOW);
  return tracebackLink("load", { since, until });
}

export function changeOutcome(change, backend, events) {
  const { status, kind, reason } = change;
  if (status === "failed")
    return problem(reworded(reason, FORCING[kind]), causeLink(change, backend, events));
  return h("p", { role: "status" }, badge(status), " ", reason);
}

/** During a dry run it has no buttons, as Roll back would be taken for the way to cancel that. */
export function lastChangeCard(backend, events, isDryRun) {
  const change = latestChange(backend);
  const { trial } = backend.rollout;
  const steps = change.status === "none" ? stepsOfStart(events) : stepsOf(change, events);
  const step = ({ state, time: at, reason }) =>
    h("li", { title: reason }, badge(state), h("small", time(at)));
  const outcome =
    change.status === "failed"
      ? changeOutcome(change, backend, events)
      : h("p", reworded(change.reason ?? steps.at(-1)?.reason ?? "", FORCING[change.kind]));
  const isDown = backend.state === "Error" && backend.last_error !== change.reason;
  const promotion = trial?.mode === "probation" ? "Keep it now" : "Promote";
  return card(
    ["Last change ", change.status !== "none" && badge(change.status)],
    h("ol.steps", { "aria-label": "States" }, steps.slice(-MAX_STEPS).map(step)),
    h(
      "div.stack",
      { "aria-live": "polite" },
      isDown && change.status === "none" ? null : outcome,
      isDown && problem(backend.last_error, lastErrorLink(backend, events)),
    ),
    !isDryRun &&
      h(
        "div.actions",
        { "data-key": "actions" },
        describeRollback(backend) && button("Roll back", () => confirmRollback(backend)),
        trial && button(promotion, () => confirmPromotion(backend), { kind: "primary" }),
      ),
  );
}

/** The events from the change's beginning to its end. */
function stepsOf({ status, kind, started }, events) {
  const kinds = [kind, ...(kind === "switch" ? ["canary", "shadow"] : [])];
  const isCleanRollback = kind === "rollback" && status !== "failed";
  if (status !== "succeeded" && !isCleanRollback) kinds.push(...FAILURE_KINDS);
  const later = events.filter(({ time }) => started && time >= started);
  return stepsUntilSettled(later, kinds);
}

/** The events of the last attempt to bring the backend up: when it or the server started, or from Error. */
function stepsOfStart(events) {
  const before = events.findLastIndex(
    ({ state }, index) =>
      state === "Initialized" || (state === "Error" && events[index + 1]?.state === "Loading"),
  );
  if (before < 0) return []; // Old events are dropped.
  const later = events.slice(before + 1);
  return stepsUntilSettled(
    later,
    later[0]?.state === "Loading" ? [later[0].kind, ...FAILURE_KINDS] : FAILURE_KINDS,
  );
}

function stepsUntilSettled(events, kinds) {
  const steps = [];
  for (const event of events) {
    if (event.state === "Initialized") break; // The server has started again.
    if (!kinds.includes(event.kind)) continue;
    steps.push(event);
    if (["Running", "Error"].includes(event.state)) break;
  }
  return steps;
}
