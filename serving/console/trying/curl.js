// A request as a curl line, beside any file that the line reads.

import { curl, LONGEST_INLINE, token } from "../common/api.js";
import { h, replace } from "../common/dom.js";
import { card, command } from "../common/widgets.js";
import { downloadButton, namedByContent } from "./downloads.js";

/** `show` takes `{json}`, `{file, json}` with the parameters as the JSON, or null for no request. */
export function curlCard(url, ...flags) {
  const node = h("div");
  function show(request) {
    if (!request) return replace(node);
    const [words, note] = request.file ? fileWords(request) : jsonWords(request);
    const needsToken = token.get() && h("small", "It reads your token from the variable MODELBAY_TOKEN.");
    replace(node, card("The same with curl", command(curl(url, ...flags, ...words)), note, needsToken));
  }
  return { node, show };
}

function jsonWords({ json }) {
  if (json.length <= LONGEST_INLINE) return [["-d", json]];
  const name = `${namedByContent("request", json)}.json`;
  return [["-d", `@${name}`], whereToRun(name, json)];
}

function fileWords({ file, json }) {
  const needsQuotes = /[,;"\\]|^[-\s]|\s$/.test(file.name);
  const name = needsQuotes ? `"./${file.name.replace(/["\\]/g, "\\$&")}"` : file.name;
  const words = ["-F", `file=@${name}`, ...(json ? ["--form-string", `parameters=${json}`] : [])];
  return [words, whereToRun(file.name, file.isExample && file)];
}

/** `content` is given for a file that the user does not have yet. */
function whereToRun(name, content) {
  const words = h("small", "Run it in the folder that holds ", h("code", name), ".");
  return h("div.actions", words, content && downloadButton("Download that file", name, content));
}
