// The Try it tab: the forms that fit what a backend serves, built anew when that changes.

import { get, getVerbatim, path, send } from "../common/api.js";
import { h, patch, replace } from "../common/dom.js";
import { choice, problem, warning } from "../common/widgets.js";
import { keepingFocus } from "./controls.js";
import { predictor } from "./predictor.js";
import { signature } from "./signature.js";
import { stateOf } from "./state.js";
import { firstForm, formsOf } from "./tasks.js";

const UNSAVED =
  "The browser has no room to store this. It stays while you use the console, but a reload will lose it.";

/** All that the forms depend on. */
const kind = ({ task, model, inputs, facts }) => JSON.stringify([task, model?.digest, inputs, facts]);

export function tryTab(id, leaving) {
  const state = stateOf(id);
  const body = h("div.stack", h("p.muted", "Waiting for the model…"));
  const unsaved = h("div.unsaved", { role: "status" });
  const isBusy = () => body.querySelector("form[aria-busy]") !== null;
  let builtFor = null;
  let shown = null;

  function save() {
    state.save();
    showUnsaved();
  }
  const showUnsaved = () => patch(unsaved, !state.isSaved && warning(UNSAVED));

  async function update(backend) {
    if (backend.state === "Error" && !builtFor) return patch(body, problem(backend.last_error));
    shown?.update(backend);
    if (!backend.ready || builtFor === kind(backend) || isBusy()) return;
    // A lazy backend that has never loaded does not know its task. This route loads it.
    if (!backend.task) await send("GET", `v2/models/${encodeURIComponent(id)}`);
    const found = await getVerbatim(path("backends", id, "examples"));
    const awake = await get(path("backends", id));
    if (isBusy() || leaving.aborted || awake.model?.digest !== backend.model?.digest) return;
    builtFor = kind(awake);
    const before = state.turnTo(awake.task);
    const model = modelOf(awake, found);
    shown = formChooser({ model, state, save, leaving }, awake);
    const change =
      before && warning(`Its task has changed from ${before} to ${awake.task}, and so have its forms.`);
    keepingFocus(body, () => replace(body, change, shown.node, signature(model)));
  }

  body.addEventListener("input", save);
  addEventListener("pagehide", save, { signal: leaving });
  showUnsaved();
  return { node: h("div.stack.trying", body, unsaved), update };
}

/** What the forms need to know of a backend. */
function modelOf({ id, task, inputs, outputs, facts, model }, { examples, made_up, has_handler }) {
  return {
    ...{ id, task, inputs, outputs, facts },
    impl: model.impl,
    labels: model.labels,
    example: examples[0] ?? { input: null, parameters: {} },
    isMadeUp: made_up,
    hasHandler: Boolean(has_handler),
  };
}

/** A panel gives `{node, update}`, as a tab does. It is built when its form is first chosen. */
function formChooser(tab, backend) {
  const { typed } = tab.state;
  const forms = formsOf(tab.model);
  const panels = new Map();
  const place = h("div", { oninput: remember, onsubmit: remember });
  let current = forms.find(({ name }) => name === typed.chosen) ?? firstForm(forms, tab.model);

  function remember() {
    typed.chosen = current.name;
  }
  function show(form) {
    current = form;
    if (!panels.has(form))
      panels.set(form, (form.panel ?? predictor)(form, (typed.forms[form.name] ??= {}), tab));
    replace(place, panels.get(form).node);
    update(backend);
  }
  function update(latest) {
    backend = latest;
    panels.get(current).update?.(backend);
  }
  function radio(form) {
    function oninput() {
      show(form);
      remember();
    }
    return choice(form.name, { type: "radio", name: "form", checked: form === current, oninput });
  }

  show(current);
  const modes = h("div.modes", { role: "radiogroup", "aria-label": "Input" }, forms.map(radio));
  return { node: [forms.length > 1 && modes, place], update };
}
