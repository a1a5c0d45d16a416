// The fields for a conversation's next turn: a message, pictures, and the results of tool calls.

import { h, replace } from "../../common/dom.js";
import { field } from "../../common/widgets.js";
import { announce, attachments, bound } from "../controls.js";
import { callsOf, written } from "./turns.js";

export function composer(isChat, values, { facts }) {
  const text = bound(h("textarea", { rows: 2, onkeydown }), values, "draft");
  const pictures = attachments("Pictures", values, "pictures", { accept: "image/*", multiple: true });
  const resultFields = h("div.stack");
  let results = [];

  /** Offer a field for each tool call of the last answer. */
  function awaitResults() {
    const calls = callsOf(values.turns.at(-1)?.answer);
    if (calls[0]?.id === results[0]?.call.id) return;
    results = calls.map((call) => ({ call, input: bound(h("input"), values, `result ${call.id}`) }));
    const fields = results.map(({ call, input }) => field(`Result of ${written(call)}`, input));
    replace(resultFields, fields);
    text.required = !calls.length;
    if (text.form?.contains(document.activeElement) && !text.value) results[0]?.input.focus();
  }

  function read() {
    const given = results.map(({ call, input }) => ({ id: call.id, content: input.value }));
    return { text: text.value, pictures: pictures.read(), results: given };
  }

  function fill(words, files) {
    text.value = words;
    pictures.set(files);
    announce(text);
  }

  function clear() {
    if (resultFields.contains(document.activeElement)) text.focus();
    fill("", []);
    awaitResults();
  }

  /** Put a turn back, before anything that was typed since. */
  function restore(turn) {
    fill([turn.text, text.value].filter(Boolean).join("\n"), [...turn.pictures, ...values.pictures]);
  }

  function onkeydown(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    text.form.requestSubmit();
  }

  text.required = true;
  awaitResults();
  const node = [
    resultFields,
    field(isChat ? "Message" : "Text to continue", text, "Enter sends. Shift-Enter starts a new line."),
    (facts.modalities?.includes("image") || values.pictures.length > 0) && pictures.node,
  ];
  const isEmpty = () => !text.value && !values.pictures.length && !results.some(({ input }) => input.value);
  return {
    node,
    read,
    clear,
    restore,
    awaitResults,
    isEmpty,
    focus: () => text.focus({ preventScroll: true }),
  };
}
