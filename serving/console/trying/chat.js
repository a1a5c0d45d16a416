// Talk to a language model, or have one without a chat template continue a text. Both stream.

import { curl, dataWords, events, send } from "../common/api.js";
import { chatSettings } from "./chat_settings.js";
import { h, replace } from "../common/dom.js";
import { button, card, command, field, filesInput, form } from "../common/widgets.js";

export function chat({ id, facts }, leaving) {
  const isChat = facts.chat !== false;
  const url = isChat ? "v1/chat/completions" : "v1/completions";
  const transcript = h("div.transcript", { role: "log", "aria-label": "Transcript", tabindex: 0 });
  const text = h("textarea", { rows: 2, required: true, onkeydown });
  const pictures = filesInput({ accept: "image/*", multiple: true });
  const settings = chatSettings(isChat);
  const resultFields = h("div.stack", { hidden: true });
  const line = h("div");
  let messages = [];
  let awaited = []; // The last answer's tool calls, each with the field for its result.
  let writing = new AbortController();

  /** What the next request adds to the conversation. */
  function newMessages() {
    const added = awaited.map(({ call, input }) => ({
      role: "tool",
      tool_call_id: call.id,
      content: input.value,
    }));
    const images = pictures.chosen().map(({ url }) => ({ type: "image_url", image_url: { url } }));
    const content = images.length ? [...images, { type: "text", text: text.value }] : text.value;
    if (content || !added.length) added.push({ role: "user", content });
    return added;
  }

  function request() {
    return JSON.stringify({
      model: id,
      ...(isChat ? { messages: [...messages, ...newMessages()] } : { prompt: text.value }),
      ...settings.read(awaited.length > 0),
      stream: true,
    });
  }

  async function submit() {
    const [body, asked, added, conversation] = [request(), text.value, newMessages(), messages];
    const answer = streamedAnswer(!isChat && asked);
    const turn = isChat ? [...added.map((message) => bubble(message, pictures)), answer.node] : [answer.node];
    showCurl();
    text.value = "";
    transcript.append(...turn);
    writing = new AbortController();
    try {
      const reply = await send("POST", url, body, AbortSignal.any([writing.signal, leaving]));
      for await (const chunk of events(reply)) {
        answer.add(chunk);
        transcript.scrollTop = transcript.scrollHeight;
      }
    } catch (error) {
      if (answer.isEmpty()) {
        for (const item of turn) item.remove();
        text.value ||= asked;
      }
      throw error;
    } finally {
      if (!answer.isEmpty() && conversation === messages) {
        messages.push(...added, answer.message());
        pictures.clear();
        awaitResults(answer.calls);
      }
    }
  }

  function awaitResults(calls) {
    awaited = calls.map((call) => ({ call, input: h("input") }));
    const fields = awaited.map(({ call, input }) => field(`Result of ${written(call)}`, input));
    replace(resultFields, fields);
    resultFields.hidden = !calls.length;
    text.required = !calls.length;
    awaited[0]?.input.focus();
  }

  function onkeydown(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    node.requestSubmit();
  }

  function clear() {
    writing.abort();
    messages = [];
    awaitResults([]);
    replace(transcript);
    showCurl();
  }

  function showCurl() {
    try {
      replace(line, command(curl(url, "-N", ...dataWords(request()))));
    } catch {
      replace(line); // Not yet a request.
    }
  }

  const node = form(
    submit,
    resultFields,
    field(isChat ? "Message" : "Text to continue", text, "Enter sends. Shift-Enter starts a new line."),
    facts.modalities?.includes("image") && field("Pictures", pictures.node),
    settings.node,
    h(
      "div.actions",
      h("button.primary", "Send"),
      button("Stop writing", () => writing.abort(), { kind: "while-busy" }),
      button("Clear", clear),
    ),
  );
  node.oninput = showCurl;
  showCurl();
  return h("div.stack", card(null, transcript, node), card("The same with curl", line));
}

const written = (call) => `${call.function.name}(${call.function.arguments})`;

function bubble({ role, content }, pictures) {
  if (role === "tool") return h("div.user", h("p.mono", content), h("small", "The tool's result"));
  if (typeof content === "string") return h("div.user", h("p", content));
  const images = pictures
    .chosen()
    .map(({ file }) => h("img", { src: URL.createObjectURL(file), alt: file.name }));
  return h("div.user", images, h("p", content.at(-1).text));
}

/** An answer that is drawn as its chunks come. `prompt` is the text that it continues, if any. */
function streamedAnswer(prompt) {
  const text = new Text();
  const calls = [];
  const callLines = h("div");
  const signature = h("small", "…");

  function add({ choices, model_version }) {
    if (!choices.length || choices[0].index) return; // The usage, or a further choice.
    const [{ delta, text: piece, finish_reason }] = choices;
    text.appendData(delta?.content ?? piece ?? "");
    for (const { index, id, function: part } of delta?.tool_calls ?? []) {
      calls[index] ??= { id, type: "function", function: { name: part.name, arguments: "" } };
      calls[index].function.arguments += part.arguments;
    }
    const lines = calls.map((call) => h("p.mono", written(call)));
    replace(callLines, lines);
    replace(signature, model_version, finish_reason === "length" && ", stopped at the token limit");
  }

  return {
    node: h("div", h("p", prompt && h("strong", prompt), text), callLines, signature),
    calls,
    add,
    isEmpty: () => !text.data && !calls.length,
    message: () => ({ role: "assistant", content: text.data, ...(calls.length && { tool_calls: calls }) }),
  };
}
