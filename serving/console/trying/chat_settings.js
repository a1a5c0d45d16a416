// The fields that shape a language model's answer: its length, a JSON schema, and tools.

import { h } from "../common/dom.js";
import { choice, field, parsed } from "../common/widgets.js";

const SCHEMA = `{"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}`;
const TOOLS = `[{"type": "function", "function": {"name": "weather", "parameters": ${SCHEMA}}}]`;

/** `read` gives the request's keys. It throws if a field's JSON is not valid. */
export function chatSettings(isChat) {
  const editor = (rows, placeholder) => h("textarea.mono", { rows, placeholder, spellcheck: "false" });
  const tokens = h("input", { type: "number", min: 1, value: 256 });
  const temperature = h("input", { type: "number", min: 0, step: "any", placeholder: "The model's" });
  const schema = editor(3, SCHEMA);
  const tools = editor(3, TOOLS);
  const forced = choice("It must call a tool, except after a result", { type: "checkbox" });
  const others = editor(1, `{"min_p": 0.05}`);

  function read(followsResults) {
    const request = {};
    if (tokens.value) request.max_tokens = tokens.valueAsNumber;
    if (temperature.value) request.temperature = temperature.valueAsNumber;
    if (schema.value.trim()) {
      const json_schema = { name: "answer", schema: parsed(schema.value, "The schema") };
      request.response_format = { type: "json_schema", json_schema };
    }
    if (tools.value.trim()) request.tools = parsed(tools.value, "The tools field", Array);
    if (forced.control.checked && !followsResults) request.tool_choice = "required";
    return others.value.trim() ? { ...request, ...parsed(others.value, "The settings field") } : request;
  }

  const more = h(
    "div.stack",
    field("JSON schema of the answer", schema),
    isChat && [field("Tools, as JSON", tools), forced],
    field("Other settings, as JSON", others),
  );
  const node = [
    h("div.pair", field("Token limit", tokens), field("Temperature", temperature)),
    h("details", h("summary", isChat ? "Schema, tools and more" : "Schema and more"), more),
  ];
  return { node, read };
}
