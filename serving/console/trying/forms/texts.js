// Forms for one text, or a few.

import { h } from "../../common/dom.js";
import { field } from "../../common/widgets.js";
import { bound, isObject, lines } from "../controls.js";

const isText = (value) => typeof value === "string";
const area = (rows, values, name, initial) =>
  bound(h("textarea", { rows }), values, name, isText(initial) ? initial : "");

function holdsTexts(input, keys) {
  return (
    isObject(input) && Object.keys(input).length === keys.length && keys.every((key) => isText(input[key]))
  );
}

export function textForm(hint) {
  function build(values, { input }) {
    const text = area(6, values, "text", input);
    return { node: field("Text to send", text, hint), read: () => ({ input: text.value }) };
  }
  return { name: "Text", fits: ({ input }) => isText(input), build };
}

/** For an object of texts. `parts` has each key's label and number of rows. */
export function objectForm(name, parts) {
  function build(values, { input }) {
    const areas = Object.entries(parts).map(([key, [label, rows]]) => ({
      key,
      label,
      text: area(rows, values, key, input?.[key]),
    }));
    return {
      node: areas.map(({ label, text }) => field(label, text)),
      read: () => ({ input: Object.fromEntries(areas.map(({ key, text }) => [key, text.value])) }),
    };
  }
  return { name, fits: ({ input }) => holdsTexts(input, Object.keys(parts)), build };
}

/** A query and its documents, sent as one input for each document. */
export function documentsForm() {
  function build(values, { input }) {
    const query = area(1, values, "query", input?.query);
    const documents = area(8, values, "documents", input?.document);
    function read() {
      const inputs = lines(documents.value).map((document) => ({ query: query.value, document }));
      if (!inputs.length) throw new Error("Write at least one document.");
      return { inputs };
    }
    return { node: [field("Query", query), field("Documents", documents, "One on each line.")], read };
  }
  return {
    name: "Documents",
    fits: ({ input }) => holdsTexts(input, ["query", "document"]) && !input.document.includes("\n"),
    build,
    reword: (message) => message.replace(/\binputs\[(\d+)\]/, (_, index) => `document ${Number(index) + 1}`),
  };
}
