// The registry: versions by name, and what can be done with each.

import { base, call, get, path, send, token } from "../common/api.js";
import { editDistro } from "./distro.js";
import { h, patch } from "../common/dom.js";
import { ref, shortDigest, size, time } from "../common/format.js";
import { importer } from "./importing.js";
import { ask, button, card, field, notify, table } from "../common/widgets.js";

const FEW = 5;
const MOST_NAMES = 100;
const COLUMNS = ["Version", "Runtime", "Size", "Digest", "Added", "Served by", ""];

export function modelsView() {
  const list = h("div.stack.versions");
  const filter = h("input", {
    type: "search",
    placeholder: "Filter by name",
    "aria-label": "Filter by name",
    oninput: draw,
  });
  const unfolded = new Set();
  let [models, backends] = [[], []];

  async function refresh() {
    [{ models }, { backends }] = await Promise.all([get(path("models")), get(path("backends"))]);
    draw();
  }

  function draw() {
    const wanted = models.filter(({ name }) =>
      name.toLowerCase().includes(filter.value.trim().toLowerCase()),
    );
    const groups = [...Map.groupBy(wanted.toReversed(), ({ name }) => name)];
    const rest = groups.length - MOST_NAMES;
    const note =
      rest > 0 ? `And ${rest} more. Filter to find them.` : !groups.length && "There is no such model.";
    patch(list, groups.slice(0, MOST_NAMES).map(group), models.length > 0 && note && h("p.muted", note));
  }

  function group([name, versions]) {
    const isFolded = versions.length > FEW && !unfolded.has(name);
    const unfold = () => (unfolded.add(name), draw());
    const shown = isFolded ? versions.slice(0, FEW) : versions;
    return card(
      name,
      table(COLUMNS, shown.map(row)),
      shown.map((version) => version.warnings?.map((text) => h("p.warning", `${ref(version)}: ${text}`))),
      isFolded && button(`Show all ${versions.length}`, unfold),
    );
  }

  function row(version) {
    const users = backends.filter(({ model, candidate }) =>
      [ref(model), ref(candidate)].includes(ref(version)),
    );
    const action = (label, run) =>
      button(label, () => run(version, refresh), { "aria-label": `${label} ${ref(version)}` });
    return [
      h("strong", version.version),
      version.impl + (version.sealed ? ", sealed" : ""),
      size(version.size),
      h("code", { title: version.digest }, shortDigest(version.digest)),
      time(version.created),
      users.length
        ? h(
            "span.badges",
            users.map(({ id }) => h("a", { href: `#/backends/${id}` }, id)),
          )
        : "–",
      h(
        "div.actions",
        action("Serve", serve),
        action("Tune", editDistro),
        action("Export", download),
        action("Delete", remove),
      ),
    ];
  }

  const node = h(
    "div.stack",
    h("div.heading", h("h1", "Models"), filter),
    card(null, importer(refresh)),
    list,
  );
  return { title: "Models", node, refresh, every: 4000 };
}

export function serve(version) {
  async function submit({ backend, workers, device }) {
    const body = { id: backend.value.trim(), model: ref(version), workers: workers.valueAsNumber };
    const more = { digest: version.digest, device: device.value.trim() };
    await call("POST", `${path("backends")}?wait=false`, { ...body, ...more });
    location.hash = `#/backends/${body.id}`;
  }
  const hint = "Clients address it by this. To change what an existing one runs, use its Switch tab.";
  ask(
    { title: `Serve ${ref(version)}`, verb: "Start", submit },
    field("Backend id", h("input", { name: "backend", value: version.name, required: true }), hint),
    h(
      "div.pair",
      field("Workers", h("input", { name: "workers", type: "number", min: 1, value: 1, required: true })),
      field("Device", h("input", { name: "device", value: "auto", required: true })),
    ),
  );
}

/** A link cannot carry the token, so with one, the browser holds the whole file before it saves it. */
async function download({ name, version, sealed }) {
  const url = path("models", name, version, "export");
  notify(`Exporting ${name}:${version}…`);
  const href = token.get() ? URL.createObjectURL(await (await send("GET", url)).blob()) : base + url;
  h("a", { href, download: `${name}-${version}.${sealed ? "age" : "tar"}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function remove(version, refresh) {
  async function submit() {
    await call("DELETE", path("models", version.name, version.version));
    notify(`Deleted ${ref(version)}.`);
    await refresh();
  }
  const warning = h("p", "Its files are removed from the server. This cannot be undone.");
  ask({ title: `Delete ${ref(version)}?`, verb: "Delete", isDangerous: true, submit }, warning);
}
