// The registry: versions by name, and what can be done with each.

import { call, get, path, send } from "../common/api.js";
import { ask } from "../common/dialogs.js";
import { editDistro } from "./distro.js";
import { h, patch } from "../common/dom.js";
import { ref, shortDigest, size, time } from "../common/format.js";
import { importer } from "./importing.js";
import { button, card, notify, saveAs, table } from "../common/widgets.js";
import { editMetadata, metadataLines } from "./metadata.js";
import { serve } from "./serving.js";
import { subjectOf, versionPath } from "./version.js";

const FEW = 5;
const MAX_NAMES = 100;
const COLUMNS = ["Version", "Runtime", "Size", "Added", "Served by", "Metadata", ""];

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
    const rest = groups.length - MAX_NAMES;
    const note =
      rest > 0 ? `And ${rest} more. Filter to find them.` : !groups.length && "There is no such model.";
    patch(list, groups.slice(0, MAX_NAMES).map(group), models.length > 0 && note && h("p.muted", note));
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
      h(
        "div.lines",
        h("strong", version.version),
        h("small.mono", { title: version.digest }, shortDigest(version.digest)),
      ),
      version.impl + (version.sealed ? ", sealed" : ""),
      size(version.size),
      time(version.created),
      users.length
        ? h(
            "span.badges",
            users.map(({ id }) => h("a", { href: `#/backends/${id}` }, id)),
          )
        : "–",
      metadataLines(version),
      h(
        "div.actions",
        action("Serve", serve),
        action("Tune", editDistro),
        action("Annotate", editMetadata),
        action("Export", download),
        action("Delete", remove),
      ),
    ];
  }

  const showImported = () => refresh().catch(() => {}); // The next refresh reports it.
  const node = h(
    "div.stack",
    h("div.heading", h("h1", "Models"), filter),
    card(null, importer(showImported)),
    list,
  );
  return { title: "Models", node, refresh, every: 4000 };
}

/** Not a link, which could neither carry the token nor tell of a failure. */
async function download(version) {
  notify(`Exporting ${ref(version)}…`);
  let file;
  try {
    file = await (await send("GET", `${versionPath(version)}/export`)).blob();
  } catch (error) {
    const brokeOff = "It broke off, or is too large for the browser. `modelbay export` streams it.";
    throw new Error(
      `${ref(version)} was not exported. ${error instanceof TypeError ? brokeOff : error.message}`,
    );
  }
  saveAs(`${version.name}-${version.version}.${version.sealed ? "age" : "tar"}`, file);
  notify(`Exported ${ref(version)}, ${size(file.size)}.`);
}

function remove(version, refresh) {
  async function submit({ reason }) {
    await call("DELETE", versionPath(version), { reason: reason.value });
    notify(`Deleted ${ref(version)}.`);
  }
  ask(
    {
      title: `Delete ${ref(version)}?`,
      verb: "Delete",
      isDangerous: true,
      subject: subjectOf(version),
      submit,
      onDone: refresh,
    },
    h("p", "Its files are removed from the server. This cannot be undone."),
  );
}
