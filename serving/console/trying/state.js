// All that the tab remembers of a backend: what was typed, its chat, and its last answers.

import { base } from "../common/api.js";

const KEY = `modelbay try it at ${base} `;
const states = new Map();
let isForgotten = false;

/** It lasts as long as the page. All but its files, answers and cleared chats also lasts through a reload. */
export function stateOf(id) {
  if (!states.has(id)) states.set(id, new State(KEY + id));
  return states.get(id);
}

/** Erase what is stored for this server, and store no more until the page is reloaded. */
export function forgetTyped() {
  isForgotten = true;
  for (const key of Object.keys(sessionStorage)) {
    if (key.startsWith(KEY)) sessionStorage.removeItem(key);
  }
}

/** One backend's. The tab's fields write to its values, and the tab saves it after each edit. */
class State {
  #key;
  #saved;
  /** The last answer of each form, by the form's values. */
  answers = new WeakMap();
  /** The turns that Undo would bring back to each chat, by the chat's values. */
  cleared = new WeakMap();
  /** False while the browser's storage refuses it. */
  isSaved = true;

  constructor(key) {
    this.#key = key;
    this.#saved = JSON.parse(sessionStorage.getItem(key)) ?? { task: null, tasks: [] };
  }

  /** Turn to what was typed for this task. Gives the task from before, if that was another. */
  turnTo(task) {
    const before = this.#saved.task;
    this.#saved.task = task;
    if (!this.typed) this.#saved.tasks.push({ task, chosen: null, forms: {} });
    return before === task ? null : before;
  }

  /** `{chosen, forms}` for the present task: the name of the form in use, and each form's values. */
  get typed() {
    return this.#saved.tasks.find(({ task }) => task === this.#saved.task);
  }

  save() {
    if (isForgotten) return;
    const text = JSON.stringify(this.#saved, (_, value) => (value instanceof File ? undefined : value));
    try {
      sessionStorage.setItem(this.#key, text);
      this.isSaved = true;
    } catch {
      sessionStorage.removeItem(this.#key); // Or a reload would show an older chat as if it were whole.
      this.isSaved = false;
    }
  }
}
