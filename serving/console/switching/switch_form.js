// The form that begins a switch or a comparison.

import { call, get, path } from "../common/api.js";
import { reasonField } from "../common/dialogs.js";
import { h, patch } from "../common/dom.js";
import { ref } from "../common/format.js";
import { choice, field, form, unloadFirstChoice } from "../common/widgets.js";
import { evidenceWarning } from "./safeguards.js";

const LIST_EVERY = 5000;

/** Gives `{node, update}`. `compare` runs a dry run, and `onSwitch` is told of a switch that has begun. */
export function switchForm(id, { compare, onSwitch }) {
  const versions = h("select", { name: "model", required: true });
  const [hint, caution] = [h("div"), h("div", { "aria-live": "polite" })];
  let listed = { time: 0, models: [] };

  async function update(backend) {
    patch(caution, evidenceWarning(backend));
    if (Date.now() - listed.time < LIST_EVERY && listed.active === ref(backend.model)) return;
    listed = { time: Date.now(), active: ref(backend.model), ...(await get(path("models"))) };
    offer(versions, hint, listed.models, backend);
  }

  // The choices under More may be out of sight, so they must not carry over to the next switch unseen.
  async function submit(elements, pressed) {
    const {
      model,
      mode,
      canary,
      probation,
      min_agreement: agreement,
      force,
      unloadsFirst,
      reason,
    } = elements;
    const version = listed.models.find((each) => ref(each) === model.value);
    const body = {
      model: model.value,
      digest: version?.digest,
      reason: reason.value,
      canary: mode.value === "canary" ? canary.valueAsNumber : null,
      shadow: mode.value === "shadow",
      probation: probation.value ? probation.valueAsNumber : null,
      min_agreement: agreement.value ? agreement.valueAsNumber / 100 : null,
      force: force.checked,
      strategy: unloadsFirst.checked ? "replace" : "overlap",
    };
    const hasChoices = agreement.value || force.checked || unloadsFirst.checked;
    if (pressed === comparing) {
      if (hasChoices) more.open = true; // They still hold for the switch that follows.
      const { digest, min_agreement, strategy } = body;
      return compare(version, { model: body.model, digest, min_agreement, strategy, reason: body.reason });
    }
    try {
      await call("POST", `${path("backends", id, "switch")}?wait=false`, body);
    } catch (error) {
      if (hasChoices) more.open = true;
      throw error;
    }
    onSwitch();
    reason.value = agreement.value = "";
    force.checked = unloadsFirst.checked = false;
  }
  const comparing = h("button", "Compare");
  const amount = (name, rest) => h("input", { name, type: "number", step: "any", min: 0, ...rest });
  const more = h(
    "details",
    h("summary", "More"),
    field("Least agreement on replay, in percent", amount("min_agreement", { max: 100 })),
    choice("Skip the replay, the evaluation and the policy", { type: "checkbox", name: "force" }),
    unloadFirstChoice(),
  );
  const share = field(
    "Canary's share, in percent",
    amount("canary", { value: 10, max: 100, required: true, disabled: true }),
  );
  const onchange = ({ target }) => void (share.hidden = share.control.disabled = target.value !== "canary");
  const mode = (value, label) =>
    choice(label, { type: "radio", name: "mode", value, checked: value === "all" });
  share.hidden = true;
  const node = form(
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
    reasonField(),
    more,
    caution,
    h("div.actions", h("button.primary", "Switch"), comparing),
    h("small", "Compare makes the same checks, but moves no traffic."),
  );
  return { node, update };
}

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
