// A long answer is drawn in parts. It always says how much is left, and offers it.

import { h, replace } from "../../common/dom.js";
import { button } from "../../common/widgets.js";

const grouped = (value) => value.toLocaleString("en");

/** Fills `list` with `draw(part, start)` for parts of `items`: `first` of them, then ten times that a click. */
export function paged(list, items, noun, draw, first = 50) {
  const summary = h("small");
  const more = button("", () => show(10 * first));
  const footer = h("div.actions", summary, more);
  let shown = 0;

  function show(number) {
    list.append(...[draw(items.slice(shown, shown + number), shown)].flat());
    shown += number;
    const left = items.length - shown;
    if (left > 0) {
      replace(summary, `${grouped(shown)} of ${grouped(items.length)} ${noun} are shown.`);
      return replace(
        more,
        left > 10 * first ? `Show ${grouped(10 * first)} more` : `Show the other ${grouped(left)}`,
      );
    }
    if (document.activeElement === more) {
      if (!list.hasAttribute("tabindex")) list.tabIndex = -1;
      list.focus({ preventScroll: true });
    }
    return replace(footer);
  }

  show(first);
  return [list, items.length > first && footer];
}
