// A list that the server filters and gives in pages, newest first.

import { get, withQuery } from "./api.js";
import { h, patch } from "./dom.js";
import { button, card } from "./widgets.js";

const PAGE_SIZE = 50;

/**
 * `controls` are the filters, each named for its query argument. They start from the page's address and are
 * kept in it. `draw` gets the server's answer, and the filters that it was asked with.
 */
export function listing(url, controls, draw) {
  const list = h("div.stack");
  const filters = h("form.filters", { onsubmit: () => false, onchange: filter }, controls);
  const [place, given] = location.hash.split("?");
  for (const control of filters.elements) control.value = new URLSearchParams(given).get(control.name) ?? "";
  let wanted = { filters: chosen(), before: null };

  function chosen() {
    return Object.fromEntries([...filters.elements].map(({ name, value }) => [name, value.trim()]));
  }

  function filter() {
    history.replaceState(null, "", withQuery(place, chosen()));
    turnTo(null);
  }

  function turnTo(before) {
    wanted = { filters: chosen(), before };
    patch(list, card(null, h("p.muted", "Loading…")));
    refresh().catch(() => {}); // The next refresh reports it.
  }

  async function refresh() {
    const asked = wanted;
    const page = await get(withQuery(url, { ...asked.filters, before: asked.before, limit: PAGE_SIZE }));
    if (asked !== wanted) return;
    const turning = h(
      "div.actions",
      asked.before && button("Newest", () => turnTo(null), { kind: "newest" }),
      page.next && button("Older", () => turnTo(page.next)),
    );
    patch(list, card(null, draw(page, asked.filters), turning));
  }

  return { node: [filters, list], refresh };
}
