// Start a backend for a version.

import { devicePicker } from "../backends/device.js";
import { call, path } from "../common/api.js";
import { ask } from "../common/dialogs.js";
import { h } from "../common/dom.js";
import { ref } from "../common/format.js";
import { field } from "../common/widgets.js";

export async function serve(version) {
  const device = await devicePicker();
  async function submit({ id, workers, reason }) {
    const body = { id: id.value.trim(), model: ref(version), digest: version.digest, reason: reason.value };
    // Only what was chosen, as the version's own files may suggest the rest.
    if (workers.value) body.workers = workers.valueAsNumber;
    if (device.read() !== "auto") body.device = device.read();
    await call("POST", `${path("backends")}?wait=false`, body);
    location.hash = `#/backends/${body.id}`;
  }
  const hint = "Clients address it by this. To change what an existing one runs, use its Switch tab.";
  ask(
    { title: `Serve ${ref(version)}`, verb: "Start", submit },
    field("Backend id", h("input", { name: "id", value: version.name, required: true }), hint),
    h(
      "div.pair",
      field("Workers", h("input", { name: "workers", type: "number", min: 1, placeholder: "The default" })),
      device.node,
    ),
  );
}
