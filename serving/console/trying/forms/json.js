// The form for a whole request, as JSON.

import { LONGEST_INLINE } from "../../common/api.js";
import { json } from "../../common/format.js";
import { field, parsed } from "../../common/widgets.js";
import { bound, codeArea } from "../controls.js";

export const jsonForm = () => ({ name: "JSON", fits: () => true, build });

function build(values, { input, parameters }) {
  const whole = { input, ...(Object.keys(parameters).length && { parameters }) };
  const compact = JSON.stringify(whole);
  const start = compact.length > LONGEST_INLINE ? compact : json(whole);
  const text = bound(codeArea(12), values, "json", start);
  function read() {
    parsed(text.value, "The request");
    return { json: text.value.trim().replace(/[ \t]*\n[ \t]*/g, " ") };
  }
  const hint = input === null && `Replace null. A file goes as {"b64": "…"}.`;
  return { node: field("Request", text, hint), read };
}
