// Dialogs. One that changes something acts only on the state that it showed.

import { h } from "./dom.js";
import { button, field, form } from "./widgets.js";

export const reasonField = () =>
  field("Reason (optional)", h("input", { name: "reason", maxlength: 1000 }), "For the audit trail.");

/**
 * A form in a dialog, which closes once `submit` has worked. `submit` gets the form's elements.
 * `onDone` then refreshes the view.
 *
 * `subject` is what it acts on: `{name, shown, read, describe}`. When the form is sent, `read` gets that anew.
 * Unless `describe` then makes the same of it as of `shown`, nothing is done. Else `submit` gets it too.
 * In an editor, which has many fields, only the button sends the form.
 */
export function ask(
  { title, verb, isDangerous, isEditor, isAudited = true, subject, submit, onDone },
  ...content
) {
  async function send(elements) {
    await submit(elements, subject && (await unchanged(subject)));
    dialog.close();
    onDone?.().catch(() => {}); // It has worked, whatever comes of this. The view reports its own trouble.
  }
  // What has been sent cannot be called back, so the dialog stays for the answer.
  const isSending = () => node.ariaBusy === "true";
  const actions = h(
    "div.actions",
    button("Cancel", () => isSending() || dialog.close(), { autofocus: isDangerous }),
    h(isDangerous ? "button.danger" : "button.primary", verb),
  );
  const node = form(send, h("h2", title), content, isAudited && reasonField(), actions);
  node.onkeydown = ({ key, target }) => !(isEditor && key === "Enter" && target.matches("input"));
  const dialog = open(title, node);
  dialog.oncancel = () => !isSending();
}

/** A dialog that only shows something. */
export function tell(title, ...content) {
  const close = button("Close", () => dialog.close());
  const dialog = open(title, h("div.stack", h("h2", title), content, h("div.actions", close)));
  dialog.classList.add("wide");
  return dialog;
}

function open(title, content) {
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() }, content);
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

async function unchanged({ name, shown, read, describe }) {
  const current = await read();
  if (JSON.stringify(describe(current)) !== JSON.stringify(describe(shown)))
    throw new Error(
      `${name} has changed since this was opened, so nothing was done. Cancel, and look again.`,
    );
  return current;
}
