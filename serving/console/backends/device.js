// Choose among the devices that the server has plugins for.

import { get, path } from "../common/api.js";
import { h } from "../common/dom.js";
import { field } from "../common/widgets.js";

const WITHOUT_INDEX = ["auto", "cpu"];

/** Gives `{node, read}`. One that the server lacks can be chosen too, as a cluster's nodes may have it. */
export async function devicePicker(current = "auto") {
  const { devices } = await get(path("plugins"));
  const [chosen, chosenIndex] = current.split(":");
  const availability = new Map([["auto", true], ...devices.map(({ name, available }) => [name, available])]);
  if (!availability.has(chosen)) availability.set(chosen, false);
  const options = [...availability].map(([value, isAvailable]) =>
    h("option", { value, selected: value === chosen }, isAvailable ? value : `${value} (not on the server)`),
  );
  const select = h("select", { name: "device", onchange }, options);
  const index = h("input", { type: "number", min: 0, max: 9999, value: chosenIndex, placeholder: "Any" });
  const indexField = field("Its index", index);
  function onchange() {
    indexField.hidden = index.disabled = WITHOUT_INDEX.includes(select.value);
  }
  onchange();
  return {
    node: [field("Device", select), indexField],
    read: () => (index.disabled || !index.value ? select.value : `${select.value}:${index.valueAsNumber}`),
  };
}
