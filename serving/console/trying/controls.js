// Controls that keep what is typed in an object of values, which the tab's state holds.

import { h, replace } from "../common/dom.js";
import { button, field, filesInput } from "../common/widgets.js";

/** Say that a value has changed, as typing does. */
export const announce = (node) => node.dispatchEvent(new Event("input", { bubbles: true }));

export const isObject = (value) => value?.constructor === Object;

export function lines(text) {
  return text
    .split("\n")
    .map((line) => line.trim())
    .filter(Boolean);
}

/** Make `node` show and set `values[name]`. It shows `initial` until it is edited. */
export function bound(node, values, name, initial = "") {
  const property = node.type === "checkbox" ? "checked" : "value";
  node[property] = Object.hasOwn(values, name) ? values[name] : initial;
  node.dataset.name = name;
  node.addEventListener("input", () => (values[name] = node[property]));
  return node;
}

export const codeArea = (rows, placeholder) => h("textarea.mono", { rows, placeholder, spellcheck: "false" });

/** Each option is a value, or a value and its label. */
export function select(options) {
  const pairs = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  return h(
    "select",
    pairs.map(([value, label]) => h("option", { value }, label)),
  );
}

/** The number in a field, or undefined if that is empty. */
export function numberIn(input, label) {
  if (!input.validity.valid) throw new Error(`“${label}” is not valid. ${input.validationMessage}`);
  return input.value ? input.valueAsNumber : undefined;
}

/** Groups of fields that can be added and removed. `build` gets one's values, and gives `{node, read}`. */
export function repeated(values, noun, initial, build) {
  const rows = values.rows ?? initial;
  const list = h("div.stack");
  const add = button(`Add a ${noun.toLowerCase()}`, () => change(rows.length, 0, { ...rows.at(-1) }));
  let groups;

  function group({ node }, index) {
    const name = `${noun} ${index + 1}`;
    const remove = button("Remove", () => change(index, 1), { "aria-label": `Remove ${name.toLowerCase()}` });
    const heading = rows.length > 1 && h("div.heading", h("h3", name), remove);
    return h("div.group", { role: "group", "aria-label": name }, heading, node);
  }
  function draw() {
    groups = rows.map(build);
    replace(list, groups.map(group));
  }
  function change(...splice) {
    rows.splice(...splice);
    draw();
    announce(list);
    add.focus();
  }

  draw();
  list.addEventListener("input", () => (values.rows = rows));
  return { node: [list, add], read: () => groups.map(({ read }) => read()) };
}

/** A file picker whose files stay in `values[name]`, each as `{name, url}` with a data: URL. */
export function attachments(label, values, name, attributes) {
  const picker = filesInput(attributes);
  const list = h("div.actions");

  function set(files) {
    values[name] = files;
    const remove = (file) => {
      set(files.filter((other) => other !== file));
      announce(list);
      picker.node.focus();
    };
    const chip = (file) =>
      button(`${file.name} ×`, () => remove(file), { "aria-label": `Remove ${file.name}` });
    replace(list, files.map(chip));
  }
  picker.node.addEventListener("input", () => {
    const added = picker.chosen().map(({ file, url }) => ({ name: file.name, url }));
    if (!added.length) return; // They are still being read.
    set(attributes.multiple ? [...values[name], ...added] : added);
    picker.clear();
  });
  function read() {
    if (!picker.node.validity.valid) throw new Error(picker.node.validationMessage);
    return values[name];
  }

  set(values[name] ?? []);
  return { node: [field(label, picker.node), list], read, set };
}

/** The bytes of base64, or of a data: URL. */
export const bytesOf = (text) =>
  Uint8Array.from(atob(text.slice(text.lastIndexOf(",") + 1)), (character) => character.charCodeAt(0));

/** Run `rebuild`, and give the focus and the caret back to the control that had them. */
export function keepingFocus(parent, rebuild) {
  const old = document.activeElement;
  const namesakes = () => [...parent.querySelectorAll("[data-name]")].filter(isNamesake);
  const isNamesake = (node) => node.dataset.name === old.dataset.name;
  const position = namesakes().indexOf(old);
  rebuild();
  const control = namesakes()[position];
  control?.focus({ preventScroll: true });
  if (control?.type === "textarea") control.setSelectionRange(old.selectionStart, old.selectionEnd);
}
