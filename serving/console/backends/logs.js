// What a backend's workers have written, as it comes.

import { get, path } from "../common/api.js";
import { h, replace } from "../common/dom.js";
import { time } from "../common/format.js";
import { soughtTraceback, startOfTraceback } from "../common/tracebacks.js";
import { card } from "../common/widgets.js";

const MAX_LINES = 2000;
const INDENTED = /^(\[\S+\] )? /; // After the request's id, if any.

export function logsTab(id) {
  const lines = h("pre.log", { tabindex: 0, role: "log", "aria-label": "Workers' output" });
  const none = h(
    "p.muted",
    { hidden: true },
    "The workers have written nothing. What a handler prints appears here.",
  );
  const noTraceback = h("p.muted", { hidden: true }, "The log has no traceback for that error.");
  let last = null;
  let sought = soughtTraceback();
  async function update() {
    // Asking for the last line again shows whether the server has since begun to count afresh.
    let found = (await get(`${path("backends", id, "logs")}?after=${last ? last.seq - 1 : 0}`)).lines;
    if (last && found[0]?.time !== last.time) {
      last = null;
      replace(lines);
      return update();
    }
    if (last) found = found.slice(1);
    const isAtEnd = lines.scrollTop + lines.clientHeight >= lines.scrollHeight - 8;
    lines.append(
      ...found.map((line) => h("div", h("span.muted", `${time(line.time)} [${line.pid}] `), line.text)),
    );
    while (lines.childElementCount > MAX_LINES) lines.firstChild.remove();
    last = found.at(-1) ?? last;
    [lines.hidden, none.hidden] = [!last, Boolean(last)];
    if (isAtEnd) lines.scrollTop = lines.scrollHeight;
    if (sought) showTraceback(found);
  }
  function showTraceback(found) {
    const index = startOfTraceback(found, sought);
    sought = null;
    noTraceback.hidden = index >= 0;
    if (index < 0) return;
    // It ends with the exception, which is the first line that is not indented.
    const isEnd = ({ pid, text }, at) => at > index && pid === found[index].pid && !INDENTED.test(text);
    const marked = [...lines.children].slice(index, Math.max(index, found.findIndex(isEnd)) + 1);
    for (const line of marked) line.classList.add("sought");
    marked.at(-1).scrollIntoView({ block: "end" });
  }
  return { node: card(null, none, noTraceback, lines), update };
}
