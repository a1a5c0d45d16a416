// Import what is dropped or chosen: an archive or a model file as it is, and anything else as one bundle.

import { get, path, pause, upload, withQuery } from "../common/api.js";
import { reasonField } from "../common/dialogs.js";
import { h, replace } from "../common/dom.js";
import { ref, size } from "../common/format.js";
import { tar } from "./tar.js";
import { button, dropZone, field, notify, problem, warning } from "../common/widgets.js";

// The server leaves litter out too. Skipping the large kinds here saves sending them.
const SKIPPED = /(^|\/)(\.git|\.venv|__pycache__|\.(mypy|pytest|ruff)_cache)(\/|$)/;
const SETTLING_TIME = 300;

/** `onImported` is given the version, and reports its own trouble: the import has worked. */
export function importer(onImported) {
  const name = h("input", { placeholder: "The bundle's own" });
  const version = h("input", { placeholder: "Its own, or the next number" });
  const reason = reasonField();
  const status = h("div");
  let isBusy = false;

  /** `found` promises `[path, file]` pairs. */
  async function take(found) {
    if (isBusy) return notify("One import at a time: wait for this one, or cancel it.");
    isBusy = true;
    const stop = new AbortController();
    const [bar, words] = [h("progress", { "aria-label": "Upload" }), h("span", "Reading…")];
    const cancel = button("Cancel", () => stop.abort());
    const requestId = `console-${crypto.getRandomValues(new Uint32Array(3)).join("-")}`;
    const fields = [name, version, reason.control];
    replace(status, h("div.upload", words, bar, cancel));
    try {
      const { blob, filename } = packed((await found).filter(([place]) => !SKIPPED.test(place)));
      function onprogress({ loaded, total }) {
        bar.value = loaded / (total || 1);
        cancel.hidden = loaded >= total; // The server finishes an import that it has the whole of.
        replace(
          words,
          loaded < total ? `${filename}: ${size(loaded)} of ${size(total)}` : `Checking ${filename}…`,
        );
      }
      const query = {
        filename,
        name: name.value.trim(),
        version: version.value.trim(),
        reason: reason.control.value,
      };
      stop.signal.throwIfAborted();
      const result = await upload(withQuery(path("models"), query), blob, {
        requestId,
        onprogress,
        signal: stop.signal,
      });
      notify(result.isNew ? `Imported ${ref(result.version)}.` : `${ref(result.version)} is already there.`);
      for (const each of fields) each.value = "";
      replace(status);
      onImported(result.version);
    } catch (error) {
      replace(status, stop.signal.aborted ? await afterCancelling(requestId) : problem(error));
      if (fields.some(({ value }) => value)) naming.open = true; // They would go to the next import unseen.
      if (!status.checkVisibility()) notify(`The import failed: ${status.textContent}`, true);
    } finally {
      isBusy = false;
    }
  }

  function picker(label, attributes) {
    function onchange({ target }) {
      if (target.files.length)
        take([...target.files].map((file) => [file.webkitRelativePath || file.name, file]));
      target.value = "";
    }
    return h("label.button", label, h("input", { type: "file", onchange, ...attributes }));
  }

  const zone = dropZone(
    (transfer) => take(dropped(transfer)),
    h("p", h("strong", "Drop a bundle to import it")),
    h("p.muted", "A folder, a tar or zip archive, or a model file such as .onnx or .pt2."),
    h(
      "div.actions",
      picker("Choose files", { multiple: true }),
      picker("Choose a folder", { webkitdirectory: true }),
    ),
  );
  const naming = h(
    "details",
    h("summary", "Name the next import"),
    h("div.pair", field("Name", name), field("Version", version)),
    reason,
  );
  return [zone, status, naming];
}

/** The last byte may have left before the page knew it. The audit trail has what became of the request. */
async function afterCancelling(requestId) {
  try {
    for (;;) {
      await pause(SETTLING_TIME);
      const { entries } = await get(path("audit"));
      const entry = entries.find(({ request_id }) => request_id === requestId);
      if (entry?.outcome === "succeeded")
        return warning(`It was too late to cancel: the server had all of it, and has it as ${entry.model}.`);
      if (entry?.outcome !== "in_progress") return h("p", "Cancelled. Nothing was stored.");
    }
  } catch (error) {
    return problem(`Whether it was cancelled in time is not known. ${error.message}`);
  }
}

function packed(files) {
  if (!files.length) throw new Error("That holds no files.");
  const [[first, file]] = files.toSorted(([, a], [, b]) => b.size - a.size);
  if (files.length === 1 && !first.includes("/")) return { blob: file, filename: first };
  const folder = `${first.split("/")[0]}/`;
  const isOneFolder = files.every(([place]) => place.startsWith(folder));
  return { blob: tar(files), filename: isOneFolder ? folder : file.name };
}

/** The entries must be taken before the drop event ends. */
async function dropped(transfer) {
  const entries = [...transfer.items].map((item) => item.webkitGetAsEntry()).filter(Boolean);
  if (!entries.length) return [...transfer.files].map((file) => [file.name, file]);
  return (await Promise.all(entries.map(walk))).flat();
}

async function walk(entry) {
  if (SKIPPED.test(entry.name)) return [];
  if (entry.isFile) return [[entry.fullPath.slice(1), await new Promise(entry.file.bind(entry))]];
  const [reader, children] = [entry.createReader(), []];
  for (let batch; (batch = await new Promise(reader.readEntries.bind(reader))).length;)
    children.push(...batch);
  return (await Promise.all(children.map(walk))).flat();
}
