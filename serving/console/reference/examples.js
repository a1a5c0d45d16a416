// An operation's examples: each as a curl line, beside its answer.

import { curl } from "../common/api.js";
import { h, replace } from "../common/dom.js";
import { json } from "../common/format.js";
import { code, command } from "../common/widgets.js";

/** `answers` has the answer's schemas and examples, by media type. */
export function examplesOf(operation, answers) {
  const requests = operation.requestBody?.content ?? {};
  const places = [...Object.values(answers), ...Object.values(requests), ...operation.parameters];
  const names = [...new Set(places.flatMap(({ examples = {} }) => Object.keys(examples)))];
  const shown = h("div.columns");

  function show(name) {
    const answer = exampleIn(answers, name);
    const isFile = Object.values(answers).every(({ schema }) => schema.format === "binary");
    const words = [...bodyWords(operation.method, exampleIn(requests, name))];
    if (isFile) words.push("--remote-name", "--remote-header-name");
    if (answer?.mediaType === "text/event-stream") words.unshift("--no-buffer");
    const line = curl(urlOf(operation, name), ...words);
    const text = answer && (typeof answer.value === "string" ? answer.value.trimEnd() : json(answer.value));
    replace(
      shown,
      h("div.example", h("h3", "Example request"), command(line)),
      h(
        "div.example",
        h("h3", "Example answer"),
        answer ? code(text, "Example answer") : h("p.muted", "A file, which curl saves under its own name."),
      ),
    );
    for (const choice of choices) choice.ariaPressed = choice.textContent === name;
  }

  const choices = names.map((name) => h("button", { type: "button", onclick: () => show(name) }, name));
  show(names[0]);
  return [
    choices.length > 1 && h("div.actions", { role: "group", "aria-label": "Examples" }, choices),
    shown,
  ];
}

function exampleIn(content, name) {
  const [mediaType, media] = Object.entries(content).find(([, { examples }]) => examples?.[name]) ?? [];
  return media && { mediaType, schema: media.schema, value: media.examples[name].value };
}

function urlOf({ path, parameters }, name) {
  const valuesIn = (place) =>
    Object.fromEntries(
      parameters
        .filter((parameter) => parameter.in === place && parameter.examples?.[name])
        .map((parameter) => [parameter.name, parameter.examples[name].value]),
    );
  const inPath = valuesIn("path");
  const query = String(new URLSearchParams(valuesIn("query")));
  return path.slice(1).replace(/\{(\w+)\}/g, (_, key) => inPath[key]) + (query && `?${query}`);
}

/** curl's words for the method and the body. Where the schema has a file, the example has its name. */
function* bodyWords(method, request) {
  if (method !== (request ? "post" : "get")) yield* ["-X", method.toUpperCase()];
  if (!request) return;
  const { mediaType, schema, value } = request;
  if (mediaType === "multipart/form-data") {
    for (const [key, field] of Object.entries(value)) {
      yield* ["-F", `${key}=${schema.properties[key].format === "binary" ? "@" : ""}${field}`];
    }
  } else if (schema.format === "binary") {
    const type = mediaType === "*/*" ? "application/octet-stream" : mediaType;
    yield* ["-H", `Content-Type: ${type}`, "--data-binary", `@${value}`];
  } else {
    yield* ["-H", `Content-Type: ${mediaType}`, "-d", written(value)];
  }
}

const LINE = 56;

/** JSON in which whatever fits on a line stays on one. */
function written(value, indent = "  ") {
  if (value === null || typeof value !== "object") return JSON.stringify(value);
  const isList = Array.isArray(value);
  const [open, close] = isList ? "[]" : "{}";
  const inner = `${indent}  `;
  const parts = Object.entries(value).map(
    ([key, item]) => (isList ? "" : `${JSON.stringify(key)}: `) + written(item, inner),
  );
  const flat = open + parts.join(", ") + close;
  if (flat.length + indent.length <= LINE && !flat.includes("\n")) return flat;
  return `${open}\n${inner}${parts.join(`,\n${inner}`)}\n${indent}${close}`;
}
