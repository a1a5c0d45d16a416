// The fields for a request's parameters. Only those that the model takes are offered.

import { asText } from "../common/format.js";
import { parseVerbatim } from "../common/api.js";
import { h } from "../common/dom.js";
import { field, parsed } from "../common/widgets.js";
import { bound, lines, numberIn, select } from "./controls.js";

export const OTHERS = "Other parameters, as JSON";
const OWN_RUNTIMES = [
  ...["transformers", "gguf", "onnx", "torch", "pytorch", "rknn", "rknpu", "mlflow"],
  ...["tensorflow", "tensorflow-lite", "tensorflow-serving", "sklearn", "xgboost", "lightgbm"],
];
const CUTS_UNASKED = ["embedding", "rerank"];

// A kind of field gives `{label, control, initial, read}`. `read` gives undefined to leave the parameter out.

function numberField(label, attributes = { min: 1 }) {
  const control = h("input", { type: "number", ...attributes });
  return { label, control, read: () => numberIn(control, label) };
}

function textField(label, placeholder) {
  const control = h("input", { placeholder });
  return { label, control, read: () => control.value.trim() || undefined };
}

function choiceField(label, options, initial = "") {
  const control = select(options);
  return { label, control, initial, read: () => control.value || undefined };
}

function flagField(label, initial = false) {
  const control = h("input", { type: "checkbox" });
  return { label, control, initial, read: () => (control.checked === initial ? undefined : !initial) };
}

function labelsField() {
  const control = h("textarea", { rows: 3 });
  return {
    label: "Labels",
    hint: "One on each line.",
    control,
    initial: "positive\nnegative",
    show: (labels) => (Array.isArray(labels) ? labels : String(labels).split(",")).join("\n"),
    read: () => lines(control.value),
  };
}

const orDefault = (options) => [["", "The model's"], ...options];

const FIELDS = new Map(
  Object.entries({
    candidate_labels: labelsField,
    dimensions: ({ facts }) => numberField("Dimensions", { min: 1, placeholder: facts.dimensions }),
    handle_impossible_answer: () => flagField("There may be no answer"),
    language: () => textField("Spoken language", "Detected"),
    max_tokens: () => numberField("Token limit"),
    multi_label: () => flagField("Several labels may apply"),
    src_lang: ({ facts }) => choiceField("From language", orDefault(facts.languages)),
    tgt_lang: ({ facts }) => choiceField("To language", orDefault(facts.languages)),
    task: ({ facts }) =>
      choiceField("Task", facts.tasks ? orDefault(facts.tasks) : [["", "transcribe"], "translate"]),
    threshold: () => numberField("Lowest score", { min: 0, max: 1, step: "any", placeholder: 0.5 }),
    timestamp_granularities: () =>
      choiceField(
        "Times",
        [
          ["", "None"],
          ["segment", "Of segments"],
          ["word", "Of words"],
        ],
        "segment",
      ),
    top_k: () => numberField("Most results"),
    truncate: ({ task }) => flagField("Cut an input that is too long", CUTS_UNASKED.includes(task)),
  }),
);

/** Whether the model takes just the parameters that its task's table lists. A handler takes any. */
export const isStandard = ({ impl, hasHandler }) => OWN_RUNTIMES.includes(impl) && !hasHandler;

/** Which of a task's parameters this model is known to take. */
function taken(names, model) {
  if (!isStandard(model)) return names.filter((name) => name === "candidate_labels");
  // An MLflow model takes those of its signature, unless it is served as a table's classifier.
  return model.impl === "mlflow" && !model.facts.labels ? (model.facts.parameters ?? []) : names;
}

/** An example's value as its field shows it, or undefined if the field cannot. */
function shownIn({ show }, value) {
  if (value == null) return undefined;
  if (show) return show(value);
  if (Array.isArray(value)) return undefined;
  return typeof value === "boolean" ? value : asText(value);
}

/** `given` holds the example's parameters. `labels` has each field's label, by the parameter's name. */
export function parameterFields(names, given, values, model) {
  const offered = taken(names, model);
  const withFields = offered.filter((name) => names.includes(name) && FIELDS.has(name));
  const fields = new Map(withFields.map((name) => [name, FIELDS.get(name)(model)]));
  const rest = { ...given };
  for (const [name, own] of fields) {
    const shown = shownIn(own, given[name]);
    bound(own.control, values, name, shown ?? own.initial);
    if (shown !== undefined) delete rest[name];
  }
  const start = Object.keys(rest).length ? JSON.stringify(rest) : "";
  const others = bound(h("input.mono", { spellcheck: "false" }), values, "others", start);
  const otherNames = offered.filter((name) => !fields.has(name));
  const takesOthers = !isStandard(model) || otherNames.length > 0 || others.value !== "";

  function read() {
    const parameters = Object.fromEntries([...fields].map(([name, own]) => [name, own.read()]));
    if (!others.value.trim()) return parameters;
    parsed(others.value, `“${OTHERS}”`);
    return { ...parameters, ...parseVerbatim(others.value) };
  }

  const hint = otherNames.length > 0 && `It also takes ${otherNames.join(", ")}.`;
  return {
    node: [h("div.fields", [...fields.values()].map(labelled)), takesOthers && field(OTHERS, others, hint)],
    read,
    labels: new Map([...fields].map(([name, { label }]) => [name, label])),
  };
}

function labelled({ label, control, hint }) {
  return control.type === "checkbox" ? h("label.choice", control, label) : field(label, control, hint);
}
