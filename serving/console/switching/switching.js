// Begin a switch, follow it, and decide a trial.

import { call, get, path } from "../common/api.js";
import { h, patch } from "../common/dom.js";
import { ref } from "../common/format.js";
import { badge, button, card, problem } from "../common/widgets.js";
import { versionPath } from "../models/version.js";
import { checkingCard, isComparing } from "./checking.js";
import { changeInProgress } from "./deciding.js";
import { evaluationReport } from "./evaluation.js";
import { causeLink, lastChangeCard, latestChange } from "./last_change.js";
import { replayReport, trialReport } from "./reports.js";
import { safeguardsCard } from "./safeguards.js";
import { switchForm } from "./switch_form.js";

export function switchTab(id) {
  const [progress, safeguards] = [h("div.stack.progress"), h("div")];
  // A dry run's report is only in its answer, so the page keeps it until it is dismissed or out of date.
  let comparison = { isAwaited: false, answer: null };
  const dismiss = () => void (comparison.answer = null);

  async function compare(version, body) {
    comparison = { isAwaited: true, answer: null, compared: version };
    try {
      comparison.basis = await basisOf(await get(path("backends", id)), version);
      comparison.answer = await call("POST", path("backends", id, "switch"), { ...body, dry_run: true });
    } finally {
      comparison.isAwaited = false;
    }
  }

  async function dismissIfOutdated(backend) {
    const checked = comparison; // Another may begin meanwhile.
    if (checked.answer && checked.basis !== (await basisOf(backend, checked.compared))) checked.answer = null;
  }

  async function update(backend, events) {
    const { rollout } = backend;
    const isChanging = changeInProgress(latestChange(backend));
    if (isChanging) dismiss();
    await dismissIfOutdated(backend);
    const { answer, isAwaited } = comparison;
    const isDryRun = !isChanging && (isAwaited || isComparing(backend, events));
    patch(safeguards, safeguardsCard(backend));
    patch(
      progress,
      checkingCard(backend, isDryRun),
      answer && [comparisonCard(comparison, events, dismiss), checkReports(answer.rollout)],
      lastChangeCard(backend, events, isDryRun),
      rollout.trial && trialReport(rollout.trial),
      !answer && (latestChange(backend) === rollout || rollout.trial) && checkReports(rollout),
    );
    await beginning.update(backend);
  }

  const beginning = switchForm(id, { compare, onSwitch: dismiss });
  const node = h(
    "div.columns.uneven",
    h("div.stack", card("New version", beginning.node), safeguards),
    progress,
  );
  return { node, update, showsEvents: true };
}

/** All that a comparison's verdict rests on, apart from the recent requests. */
async function basisOf({ model, settings, policy, evaluation }, compared) {
  const stored = await get(versionPath(compared)).catch((error) => {
    if (error.code !== "model_not_found") throw error;
  });
  const versions = [model, stored].map((each) => [ref(each), each?.digest, each?.disthash]);
  return JSON.stringify([versions, settings, policy, evaluation]);
}

function comparisonCard({ compared, answer }, events, dismiss) {
  const { model, rollout } = answer;
  return card(
    ["Comparison ", badge(rollout.status)],
    rollout.status === "passed"
      ? h("p", { role: "status" }, `${ref(compared)} would pass.`)
      : problem(rollout.reason, causeLink(rollout, answer, events)),
    h("p.muted", `Nothing was changed: ${ref(model)} is still active.`),
    button("Dismiss", dismiss),
  );
}

export const checkReports = ({ evaluation, replay, reason }) => [
  evaluation && evaluationReport(evaluation, reason),
  replay && replayReport(replay, reason),
];
