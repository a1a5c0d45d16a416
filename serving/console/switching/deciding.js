// The dialogs that end a trial or undo a change.

import { reworded } from "../common/advice.js";
import { call, get, path } from "../common/api.js";
import { ask } from "../common/dialogs.js";
import { h } from "../common/dom.js";
import { ref } from "../common/format.js";
import { choice } from "../common/widgets.js";

/** The kind of change that is under way. */
export const changeInProgress = ({ status, kind }) => (status === "in_progress" ? kind : null);

export const confirmRollback = (backend) => confirmChange(backend, "rollback", describeRollback);
export const confirmPromotion = (backend) => confirmChange(backend, "promote", describePromotion);

/**
 * A dialog for what `describe` makes of the backend. `describe` gives null if there is nothing to act on, and
 * `forcing` labels the choice to force, if there is one.
 */
function confirmChange(backend, action, describe) {
  const { title, verb, effect, body, forcing } = describe(backend);
  async function submit({ force, reason }) {
    const url = `${path("backends", backend.id, action)}?wait=false`;
    try {
      await call("POST", url, { ...body, force: force?.checked, reason: reason.value });
    } catch (error) {
      throw new Error(reworded(error.message, "force it"));
    }
  }
  const subject = {
    name: backend.id,
    shown: backend,
    read: () => get(path("backends", backend.id)),
    describe: (status) => [describe(status), status.settings],
  };
  ask(
    { title, verb, subject, submit },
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

export function describeRollback({ id, model, candidate, previous, rollout }) {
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
