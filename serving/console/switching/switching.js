// Begin a switch, follow it, and decide a trial.

import { call, get, path } from "../common/api.js";
import { checkingCard, isComparing } from "./checking.js";
import { h, patch } from "../common/dom.js";
import { evaluationReport } from "./evaluation.js";
import { ref, time } from "../common/format.js";
import { replayReport, trialReport } from "./reports.js";
import { evidenceWarning, safeguardsCard } from "./safeguards.js";
import { ask, badge, button, card, choice, field, form, problem } from "../common/widgets.js";

const RESTING = ["Running", "Error", "Exited"];

export function switchTab(id) {
  const versions = h("select", { name: "model", required: true });
  const [progress, hint] = [h("div.stack.progress"), h("div")];
  const [caution, safeguards] = [h("div", { "aria-live": "polite" }), h("div")];
  let listed = 0;
  let isWaiting = false;
  // A dry run's report is only in its answer, so the page keeps it until it is dismissed or out of date.
  let comparison = null;
  async function compare(body) {
    comparison = null;
    isWaiting = true;
    try {
      const answer = await call("POST", path("backends", id, "switch"), { ...body, dry_run: true });
      comparison = { ...answer, compared: body.model };
    } finally {
      isWaiting = false;
    }
  }
  const dismiss = () => void (comparison = null);
  async function update(backend, events) {
    patch(caution, evidenceWarning(backend));
    patch(safeguards, safeguardsCard(backend));
    if (Date.now() - listed > 5000) {
      listed = Date.now();
      offer(versions, hint, (await get(path("models"))).models, backend);
    }
    const { rollout, model } = backend;
    if (changeInProgress(rollout) || ref(comparison?.model) !== ref(model)) dismiss();
    const isDryRun = !changeInProgress(rollout) && (isWaiting || isComparing(backend, events));
    patch(
      progress,
      checkingCard(backend, isDryRun),
      comparison && [comparisonCard(comparison, dismiss), checkReports(comparison.rollout)],
      lastChange(id, backend, events, isDryRun),
      rollout.trial && trialReport(rollout.trial),
      !comparison && checkReports(rollout),
    );
  }
  const beginning = card("New version", switchForm(id, { versions, hint, caution }, { compare, dismiss }));
  const node = h("div.columns.uneven", h("div.stack", beginning, safeguards), progress);
  return { node, update, showsEvents: true };
}

function comparisonCard({ model, compared, rollout: { status, reason } }, dismiss) {
  return card(
    ["Comparison ", badge(status)],
    status === "passed" ? h("p", { role: "status" }, `${compared} would pass.`) : problem(withWayOut(reason)),
    h("p.muted", `Nothing was changed: ${ref(model)} is still active.`),
    button("Dismiss", dismiss),
  );
}

const checkReports = ({ evaluation, replay, reason }) => [
  evaluation && evaluationReport(evaluation, reason),
  replay && replayReport(replay, reason),
];

/** The backend's own model comes first, and newer versions before older. */
function offer(select, hint, models, backend) {
  const isOwn = (version) => version.name === backend.model?.name;
  const ordered = models.toReversed().sort((a, b) => isOwn(b) - isOwn(a));
  const active = ref(backend.model);
  const chosen = select.value;
  patch(
    select,
    h("option", { value: "" }, "Choose…"),
    ordered.map(ref).map((value) => h("option", { value }, value === active ? `${value} (active)` : value)),
  );
  select.value = chosen;
  const link = h("a", { href: "#/models" }, "Import another");
  patch(hint, ordered.filter(isOwn).length < 2 && h("small", "This model has one version. ", link, "."));
}

function switchForm(id, { versions, hint, caution }, { compare, dismiss }) {
  // The choices under More may be out of sight, so they must not carry over to the next switch unseen.
  async function submit({ model, mode, share, probation, agreement, force, replace }, pressed) {
    const body = {
      model: model.value,
      canary: mode.value === "canary" ? share.valueAsNumber : null,
      shadow: mode.value === "shadow",
      probation: probation.value ? probation.valueAsNumber : null,
      min_agreement: agreement.value ? agreement.valueAsNumber / 100 : null,
      force: force.checked,
      strategy: replace.checked ? "replace" : "overlap",
    };
    const hasChoices = agreement.value || force.checked || replace.checked;
    if (pressed === comparing) {
      if (hasChoices) more.open = true; // They still hold for the switch that follows.
      return compare({ model: body.model, min_agreement: body.min_agreement, strategy: body.strategy });
    }
    try {
      await call("POST", `${path("backends", id, "switch")}?wait=false`, body);
    } catch (error) {
      if (hasChoices) more.open = true;
      throw new Error(withWayOut(error.message));
    }
    dismiss();
    agreement.value = "";
    force.checked = replace.checked = false;
  }
  const comparing = h("button", "Compare");
  const amount = (name, rest) => h("input", { name, type: "number", step: "any", min: 0, ...rest });
  const more = h(
    "details",
    h("summary", "More"),
    field("Least agreement on replay, in percent", amount("agreement", { max: 100 })),
    choice("Skip the replay, the evaluation and the policy", { type: "checkbox", name: "force" }),
    choice("Unload the old version first, as two do not fit", { type: "checkbox", name: "replace" }),
  );
  const share = field(
    "Canary's share, in percent",
    amount("share", { value: 10, max: 100, required: true, disabled: true }),
  );
  const onchange = ({ target }) => void (share.hidden = share.control.disabled = target.value !== "canary");
  const mode = (value, label) =>
    choice(label, { type: "radio", name: "mode", value, checked: value === "all" });
  share.hidden = true;
  return form(
    submit,
    field("Version", versions),
    hint,
    h(
      "fieldset",
      { onchange },
      h("legend", "Give it"),
      mode("all", "All requests"),
      mode("canary", "A share of them, as a canary"),
      mode("shadow", "Copies of them, as a shadow"),
    ),
    share,
    field(
      "Probation, in seconds",
      amount("probation"),
      "Once it is active, the old version stays ready to step in. If the policy asks for longer, that holds.",
    ),
    more,
    caution,
    h("div.actions", h("button.primary", "Switch"), comparing),
    h("small", "Compare makes the same checks, but moves no traffic."),
  );
}

/** During a dry run it has no buttons, as Roll back would be taken for the way to cancel that. */
function lastChange(id, backend, events, isDryRun) {
  const { status, kind, reason, trial } = backend.rollout;
  const outcome = reason && withWayOut(reason, kind === "promote" ? "force it, under Promote" : undefined);
  const changes = events.filter((each) => each.kind !== "compare");
  const steps = changes.slice(changes.slice(0, -1).findLastIndex((each) => RESTING.includes(each.state)) + 1);
  const step = ({ state, time: at, reason: why }) =>
    h("li", { title: why }, badge(state), h("small", time(at)));
  const rollBack = () => confirmChange(id, backend, "rollback", describeRollback);
  const promote = () => confirmChange(id, backend, "promote", describePromotion);
  return card(
    ["Last change ", status !== "none" && badge(status)],
    h("ol.steps", { "aria-label": "States" }, steps.slice(-8).map(step)),
    h(
      "div",
      { "aria-live": "polite" },
      status === "failed" ? problem(outcome) : h("p", outcome ?? steps.at(-1)?.reason),
    ),
    !isDryRun &&
      h(
        "div.actions",
        { "data-key": "actions" },
        describeRollback(backend) && button("Roll back", rollBack),
        trial && button(trial.mode === "probation" ? "Keep it now" : "Promote", promote, { kind: "primary" }),
      ),
  );
}

/** The server's refusals end with the command's flag. This names the page's own control instead. */
const withWayOut = (message, way = "skip the checks, under More") =>
  message.replace(/use --force( \("force": true\))?$/, `${way}.`);

/** The kind of change that is under way. */
const changeInProgress = ({ status, kind }) => (status === "in_progress" ? kind : null);

/**
 * A dialog for what `describe` makes of the backend. It acts only if that, and the settings, are still the
 * same when it is confirmed. `describe` gives null if there is nothing to act on, and `forcing` labels
 * the choice to force, if there is one.
 */
function confirmChange(id, backend, action, describe) {
  const state = (status) => JSON.stringify([describe(status), status.settings]);
  const { title, verb, effect, body, forcing } = describe(backend);
  async function submit({ force }) {
    if (state(await get(path("backends", id))) !== state(backend))
      throw new Error(
        `${id} has changed since this was opened, so nothing was done. Cancel, and look again.`,
      );
    try {
      await call(
        "POST",
        `${path("backends", id, action)}?wait=false`,
        force?.checked ? { ...body, force: true } : body,
      );
    } catch (error) {
      throw new Error(withWayOut(error.message, "force it"));
    }
  }
  ask(
    { title, verb, submit },
    h("p", effect),
    forcing && choice(forcing, { type: "checkbox", name: "force" }),
  );
}

function describePromotion({ rollout: { trial } }) {
  if (!trial) return null;
  const [verb, effect] =
    trial.mode === "probation"
      ? ["Keep", `Its probation ends, and ${trial.old.model} is unloaded.`]
      : ["Promote", `It takes all requests from ${trial.old.model}.`];
  const forcing = "Force it, even if it has been failing or the policy is against it";
  return { title: `${verb} ${trial.new.model}?`, verb, effect, body: {}, forcing };
}

function describeRollback({ id, model, candidate, previous, rollout }) {
  const change = changeInProgress(rollout);
  if (change === "rollback" || !(candidate || previous)) return null;
  // In probation, only a switch is called off alone. With any other load, the probation ends too.
  const isProbation = (rollout.trial?.mode ?? rollout.status) === "probation";
  const staysActive = candidate && (change === "switch" || !isProbation);
  const [leaving, target] = [ref(candidate ?? model), ref(staysActive ? model : previous)];
  let effect;
  if (!staysActive) effect = `${target} takes over, with the settings that it had.`;
  else if (change === "switch")
    effect = `The switch to ${leaving} is called off. ${target} stays active, and any earlier trial goes on.`;
  else if (leaving === target)
    effect = `What is loading or on trial is dropped, and ${target} answers every request, as it is set now.`;
  else effect = `${leaving} is dropped, and ${target} answers every request.`;
  // The server checks both names. But it leaves `if_current` altogether, so one that stays is not named.
  const stays = leaving === target || (change === "switch" && leaving === rollout.trial?.new.model);
  const body = { if_target: target, if_current: stays ? null : leaving };
  return { title: `Roll ${id} back?`, verb: "Roll back", effect, body };
}
