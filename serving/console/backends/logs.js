// What a backend's workers have written, as it comes.

import { get, path } from "../common/api.js";
import { h, replace } from "../common/dom.js";
import { time } from "../common/format.js";
import { card } from "../common/widgets.js";

const MOST_LINES = 2000;

export function logsTab(id) {
  const lines = h("pre.log", { tabindex: 0, role: "log", "aria-label": "Workers' output" });
  const none = h(
    "p.muted",
    { hidden: true },
    "The workers have written nothing. What a handler prints appears here.",
  );
  let last = null;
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
    while (lines.childElementCount > MOST_LINES) lines.firstChild.remove();
    last = found.at(-1) ?? last;
    [lines.hidden, none.hidden] = [!last, Boolean(last)];
    if (isAtEnd) lines.scrollTop = lines.scrollHeight;
  }
  return { node: card(null, none, lines), update };
}
