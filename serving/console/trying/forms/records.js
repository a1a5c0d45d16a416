// Forms for a table model: records with a field for each column, or a CSV file.

import { asText } from "../../common/format.js";
import { parseVerbatim } from "../../common/api.js";
import { h } from "../../common/dom.js";
import { field } from "../../common/widgets.js";
import { answerForEachRow } from "../answers/shapes.js";
import { bound, isObject, repeated, select } from "../controls.js";
import { fileForm } from "./files.js";

const MAX_LISTED_CATEGORIES = 100; // The status lists no more, so there may be others.
const KINDS = [
  [/^float/i, "a number"],
  [/^u?int/i, "a whole number"],
  [/^string/, "text, or a date"],
];

export const csvForm = () => ({ ...fileForm("csv"), name: "CSV", draw: answerForEachRow("Row") });

export function recordsForm(inputs, facts) {
  const hasNames = inputs[0].shape?.length !== 2;
  const specs = hasNames
    ? inputs
    : Array.from({ length: facts.columns }, (_, index) => ({ ...inputs[0], name: `${index}` }));
  const categories = new Map(Object.entries(facts.categories ?? {}));
  const columns = specs.map((spec) => ({ ...spec, categories: categories.get(spec.name) }));

  const names = new Set(columns.map(({ name }) => name));
  const isCell = ([name, value]) => names.has(name) && !Array.isArray(value) && !isObject(value);
  const isRecord = (value) =>
    (hasNames ? isObject(value) : Array.isArray(value)) && Object.entries(value).every(isCell);
  const recordsIn = (input) => (isRecord(input) ? [input] : input);
  const fits = ({ input }) =>
    Array.isArray(recordsIn(input)) && recordsIn(input).length > 0 && recordsIn(input).every(isRecord);

  function record(row) {
    const cells = columns.map((column) => cell(column, row));
    function read() {
      const values = cells.map(({ read }) => read());
      return hasNames ? Object.fromEntries(columns.map(({ name }, index) => [name, values[index]])) : values;
    }
    const nodes = cells.map(({ node }) => node);
    return { node: h("div.fields", nodes), read };
  }

  function build(values, example) {
    const initial = fits(example) ? recordsIn(example.input).map(typedRow) : [{}];
    const records = repeated(values, "Record", initial, record);
    const note = h("small", "An empty field is a missing value.");
    return { node: [records.node, note], read: () => ({ input: records.read() }) };
  }

  const reword = (message) => message.replace(/^row (\d+):/, (_, index) => `record ${Number(index) + 1}:`);
  return { name: "Records", fits, build, draw: answerForEachRow("Record"), reword };
}

const keyOf = (name) => `column ${name}`;

function typedRow(record) {
  const known = Object.entries(record).filter(([, value]) => value !== null);
  return Object.fromEntries(known.map(([name, value]) => [keyOf(name), asText(value)]));
}

function cell({ name, dtype, categories }, row) {
  const choices = categories ?? (/^bool/.test(dtype) ? [true, false] : null);
  const isListed = choices !== null && choices.length < MAX_LISTED_CATEGORIES;
  const typed = row[keyOf(name)];
  const options = isListed && new Set(["", ...choices.map(asText), typed ?? ""]);
  const control = bound(options ? select([...options]) : h("input"), row, keyOf(name));
  const kind = categories ? "a category" : KINDS.find(([pattern]) => pattern.test(dtype))?.[1];

  function read() {
    const text = control.value;
    if (text === "") return null;
    const category = categories?.find((known) => asText(known) === text);
    if (typeof category === "string" || (dtype === "string" && category === undefined)) return text;
    // The server reads other text as it reads a CSV cell, and says what is wrong with it.
    return /^(true|false|-?(0|[1-9]\d*)(\.\d+)?(e[-+]?\d+)?)$/.test(text) ? parseVerbatim(text) : text;
  }
  const label = /^\d+$/.test(name) ? `Column ${name}` : name;
  return { node: field([label, !isListed && kind && h("small", ` ${kind}`)], control), read };
}
