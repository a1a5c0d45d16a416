// The fields that shape a language model's answer: its length, a JSON schema, and tools.

import { h } from "../../common/dom.js";
import { field, parsed } from "../../common/widgets.js";
import { bound, codeArea, numberIn } from "../controls.js";
import { isStandard } from "../parameters.js";

const SCHEMA = `{"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}`;
const TOOLS = `[{"type": "function", "function": {"name": "weather", "parameters": ${SCHEMA}}}]`;
const DEFAULT_TOKENS = 256;

/** Each field's label, by the key of the request that it fills. */
export const LABELS = new Map([
  ["max_tokens", "Token limit"],
  ["temperature", "Temperature"],
  ["response_format", "JSON schema of the answer"],
  ["tools", "Tools, as JSON"],
  ["tool_choice", "It must call a tool, except after a result"],
]);

/** `read` gives the request's keys. It throws if a field is not valid. */
export function chatSettings(isChat, values, model) {
  const can = (key) => model.facts.capabilities?.includes?.(key) === true;
  const [takesSchema, takesTools] = [can("response_format"), isChat && can("tools")];
  const control = (name, node, initial) => bound(node, values, name, initial);
  const half = Math.floor((model.facts.max_model_len ?? Infinity) / 2); // The rest is for the prompt.
  const tokens = control("tokens", h("input", { type: "number", min: 1 }), Math.min(DEFAULT_TOKENS, half));
  const temperature = control(
    "temperature",
    h("input", { type: "number", min: 0, step: "any", placeholder: "The model's" }),
  );
  const schema = control("schema", codeArea(3, SCHEMA));
  const tools = control("tools", codeArea(4, TOOLS));
  const forced = control("forced", h("input", { type: "checkbox" }), false);
  const others = control("others", codeArea(1, isStandard(model) && `{"min_p": 0.05}`));

  function read(followsResults) {
    const request = {
      max_tokens: numberIn(tokens, LABELS.get("max_tokens")),
      temperature: numberIn(temperature, LABELS.get("temperature")),
    };
    if (takesSchema && schema.value.trim()) {
      const json_schema = { name: "answer", schema: parsed(schema.value, "The schema") };
      request.response_format = { type: "json_schema", json_schema };
    }
    if (takesTools && tools.value.trim()) request.tools = parsed(tools.value, "The tools field", Array);
    if (takesTools && forced.checked && !followsResults) request.tool_choice = "required";
    return others.value.trim() ? { ...request, ...parsed(others.value, "The settings field") } : request;
  }

  const labelled = (key, node) => field(LABELS.get(key), node);
  const more = h(
    "div.stack",
    takesSchema && labelled("response_format", schema),
    takesTools && [labelled("tools", tools), h("label.choice", forced, LABELS.get("tool_choice"))],
    field("Other settings, as JSON", others),
  );
  const title = [takesSchema && "Schema", takesTools && "tools"].filter(Boolean).join(", ");
  const open = [schema, tools, others].some(({ value }) => value);
  const node = [
    h("div.pair", labelled("max_tokens", tokens), labelled("temperature", temperature)),
    h("details", { open }, h("summary", title ? `${title} and more` : "More"), more),
  ];
  return { node, read };
}
