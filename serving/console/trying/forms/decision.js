// The form for a decision: a state, and typed questions about it.

import { h } from "../../common/dom.js";
import { field } from "../../common/widgets.js";
import { bound, isObject, lines, repeated, select } from "../controls.js";

const TYPES = [
  ["noul", "Yes or no"],
  ["choice", "A choice"],
  ["score", "A score"],
];
const HINTS = {
  noul: "Optional: a line “true: what yes means”, and a line “false: what no means”.",
  choice: "One on each line, as “name” or “name: meaning”.",
  score: "One level on each line, the lowest first.",
};

export const decisionForm = () => ({ name: "Questions", fits, build });

const isLine = (value) => value == null || (typeof value === "string" && !value.includes("\n"));

/** Only JSON can hold a state or criteria that are more than text. */
function fits({ input }) {
  const isPlain = (question) =>
    isObject(question) &&
    isLine(question.instructions) &&
    Object.entries(question.criteria ?? {}).every(
      ([name, meaning]) => !name.includes(":") && isLine(meaning),
    );
  return (
    typeof input?.state === "string" &&
    isObject(input.questions) &&
    Object.values(input.questions).every(isPlain)
  );
}

function build(values, example) {
  const given = fits(example) ? example.input : { state: "", questions: { answer: {} } };
  const state = bound(h("textarea", { rows: 4 }), values, "state", given.state);
  const questions = repeated(values, "Question", Object.entries(given.questions).map(typedRow), question);
  function read() {
    const entries = questions.read();
    if (new Map(entries).size < entries.length) throw new Error("Give each question a name of its own.");
    return { input: { state: state.value, questions: Object.fromEntries(entries) } };
  }
  return { node: [field("State", state, "What the questions are about."), questions.node], read };
}

function typedRow([name, { type, instructions, criteria }]) {
  const option = ([key, meaning]) => (meaning ? `${key}: ${meaning}` : key);
  const options = Array.isArray(criteria) ? criteria : Object.entries(criteria ?? {}).map(option);
  return { name, type: type ?? "noul", instructions: instructions ?? "", options: options.join("\n") };
}

function question(row) {
  const name = bound(h("input"), row, "name");
  const type = bound(select(TYPES), row, "type");
  const instructions = bound(h("input"), row, "instructions");
  const options = bound(h("textarea", { rows: 3 }), row, "options");
  const hint = new Text(HINTS[type.value] ?? "");
  type.oninput = () => void (hint.data = HINTS[type.value]);

  function read() {
    const given = lines(options.value);
    if (!given.length && type.value !== "noul")
      throw new Error(`The question “${name.value}” needs options.`);
    const criteria = type.value === "score" ? given : Object.fromEntries(given.map(nameAndMeaning));
    const asked = { type: type.value, instructions: instructions.value || undefined };
    return [name.value, given.length ? { ...asked, criteria } : asked];
  }
  const node = [
    h("div.pair", field("Name", name), field("Kind", type)),
    field("Instructions", instructions),
    field("Options", options, hint),
  ];
  return { node, read };
}

function nameAndMeaning(line) {
  const [name, ...meaning] = line.split(":");
  return [name.trim(), meaning.join(":").trim() || null];
}
