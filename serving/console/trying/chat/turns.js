// A conversation as plain data, which the tab's state can store.
//
// A turn is what the user sent, `{text, pictures, results}`, with the model's `answer`.

/** Its `ending` holds until the stream says otherwise, so a reload cannot make it look whole. */
export const newAnswer = () => ({ text: "", reasoning: "", calls: [], version: null, ending: "interrupted" });

export const isEmpty = ({ text, reasoning, calls }) => !text && !reasoning && !calls.length;

/** Add a chunk of a stream to the answer. */
export function extend(answer, { choices, model_version }) {
  if (!choices.length) return; // The usage.
  const [{ index, delta, text, finish_reason }] = choices;
  if (index) {
    answer.hasOtherChoices = true;
    return;
  }
  answer.version = model_version;
  answer.text += delta?.content ?? text ?? "";
  answer.reasoning += delta?.reasoning_content ?? "";
  for (const { index, id, function: part } of delta?.tool_calls ?? []) {
    answer.calls[index] ??= { id, type: "function", function: { name: part.name, arguments: "" } };
    answer.calls[index].function.arguments += part.arguments ?? "";
  }
  if (finish_reason) answer.ending = finish_reason === "length" ? "length" : "whole";
}

/** The arguments of a call in an answer that was cut may be incomplete, so it waits for no result. */
export const callsOf = (answer) => (answer?.ending === "whole" ? answer.calls : []);

export const written = (call) => `${call.function.name}(${call.function.arguments})`;

/** The turn as OpenAI's messages. */
export function messagesOf({ text, pictures, results, answer }) {
  const messages = results.map(({ id, content }) => ({ role: "tool", tool_call_id: id, content }));
  const images = pictures.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  const content = images.length ? [...images, { type: "text", text }] : text;
  if (content || !messages.length) messages.push({ role: "user", content });
  if (answer) {
    const calls = callsOf(answer);
    messages.push({ role: "assistant", content: answer.text, ...(calls.length && { tool_calls: calls }) });
  }
  return messages;
}
