// Talk to a language model, or have one without a chat template continue a text. Both stream.

import { events, send } from "../../common/api.js";
import { h } from "../../common/dom.js";
import { button, card, form } from "../../common/widgets.js";
import { inFieldNames } from "../advice.js";
import { announce } from "../controls.js";
import { curlCard } from "../curl.js";
import { composer } from "./composer.js";
import { chatSettings, LABELS } from "./settings.js";
import { transcript } from "./transcript.js";
import { extend, isEmpty, messagesOf, newAnswer } from "./turns.js";

export const chatForm = (isChat) => ({
  name: isChat ? "Chat" : "Complete",
  isChat,
  fits: () => true,
  panel: chat,
});

function chat({ name, isChat }, values, { model, state, save, leaving }) {
  values.turns ??= [];
  const url = isChat ? "v1/chat/completions" : "v1/completions";
  const log = transcript(isChat);
  const draft = composer(isChat, values, model);
  const settings = chatSettings(isChat, values, model);
  const curl = curlCard(url, "-N");
  let writing = new AbortController();
  let lastRequest = null;

  function request(turn) {
    const asked = isChat ? { messages: [...values.turns, turn].flatMap(messagesOf) } : { prompt: turn.text };
    const json = JSON.stringify({
      model: model.id,
      ...asked,
      ...settings.read(turn.results.length > 0),
      stream: true,
    });
    return { json };
  }

  async function submit() {
    const turn = draft.read();
    lastRequest = request(turn);
    turn.answer = newAnswer();
    const { turns } = values;
    turns.push(turn);
    const redraw = log.add(turn, true);
    draft.clear();
    state.cleared.delete(values);
    undo.hidden = true;
    actions.scrollIntoView({ block: "nearest" });
    try {
      await stream(turn.answer, () => redraw(true));
    } catch (error) {
      if (isEmpty(turn.answer)) takeBack(turns);
      throw inPageTerms(error);
    } finally {
      redraw(false);
      draft.awaitResults();
      save();
    }
  }

  async function stream(answer, onChunk) {
    writing = new AbortController();
    stop.ariaDisabled = null;
    try {
      const reply = await send("POST", url, lastRequest.json, AbortSignal.any([writing.signal, leaving]));
      for await (const chunk of events(reply)) {
        extend(answer, chunk);
        onChunk();
      }
      if (answer.ending === "interrupted") answer.ending = "whole";
    } catch (error) {
      if (!leaving.aborted) answer.ending = writing.signal.aborted ? "stopped" : "broken";
      throw error instanceof TypeError ? new Error("The connection to the server broke off.") : error;
    } finally {
      stop.ariaDisabled = "true";
    }
  }

  /** A message that got no answer at all goes back to its field. */
  function takeBack(turns) {
    const turn = turns.pop();
    log.show(values.turns);
    draft.restore(turn);
  }

  function inPageTerms(error) {
    if (error.code !== "invalid_input") return error;
    const wayOut = isChat && values.turns.length ? "lower the limit, or clear the chat" : "$&";
    const message = error.message
      .replace(/^(max_tokens|messages|prompt): /, "")
      .replace("shorten one of them", wayOut);
    return Object.assign(error, { message: inFieldNames(message, LABELS) });
  }

  function setTurns(turns) {
    values.turns = turns;
    lastRequest = null;
    log.show(turns);
    draft.awaitResults();
    announce(node);
  }

  function clear() {
    if (!values.turns.length) return;
    writing.abort();
    state.cleared.set(values, values.turns);
    undo.hidden = false;
    setTurns([]);
  }
  function bringBack() {
    undo.hidden = true;
    setTurns(state.cleared.get(values));
    state.cleared.delete(values);
    draft.focus();
  }

  function showCurl() {
    try {
      curl.show(draft.isEmpty() && lastRequest ? lastRequest : request(draft.read()));
    } catch {
      curl.show(null); // Send says what is wrong with it.
    }
  }

  // Stop never moves or goes, so a second click lands on it again.
  function stopWriting() {
    writing.abort();
    draft.focus();
  }
  const stop = button("Stop writing", stopWriting, { "aria-disabled": "true" });
  const undo = button("Undo", bringBack, { hidden: !state.cleared.has(values) });
  const actions = h("div.actions.sending", h("button.primary", "Send"), stop);
  const heading = h("div.heading", h("h2", name), h("div.actions", undo, button("Clear", clear)));
  const talk = card(null, heading, log.node, form(submit, draft.node, actions));
  const node = h(
    "div.stack",
    { oninput: showCurl },
    h("div.columns.chat", talk, card("Settings", settings.node)),
    curl.node,
  );
  log.show(values.turns);
  showCurl();
  return { node };
}
