// A reply of the predict route: what was cut, the drawn answer, and where it came from.

import { h, replace } from "../../common/dom.js";
import { duration, ref } from "../../common/format.js";
import { warning } from "../../common/widgets.js";
import { downloadButton } from "../downloads.js";
import { asJson } from "./numbers.js";
import { drawn, numbered } from "./shapes.js";

export function drawnReply({ asked: { sent }, reply, text }, form, model) {
  const isList = "outputs" in reply;
  const output = isList ? reply.outputs : reply.output;
  const byShape = () =>
    isList
      ? numbered("Input", output, model, sent.inputs)
      : drawn(output, { ...sent, media: form.media }, model);
  const whole = h("div.stack");
  const ontoggle = () =>
    replace(whole, asJson(reply), h("div.actions", downloadButton("Download", "answer.json", text)));
  return [
    cuts(reply, isList ? output : [output], sent, model.facts).map((words) => warning(words)),
    form.draw?.(output, sent, model) ?? byShape(),
    h("small", `${ref(reply.model)}, in ${duration(reply.timing.server_ms)}`),
    h("details", { ontoggle }, h("summary", "As JSON"), whole),
  ];
}

/** Sentences about inputs that the model read only in part, and outputs that it did not finish. */
function cuts({ usage }, outputs, { parameters }, facts) {
  const some = (count, noun) =>
    outputs.length === 1
      ? `The ${noun} was`
      : `${count} of the ${outputs.length} ${noun}s ${count === 1 ? "was" : "were"}`;
  const limit = facts.max_model_len ? ` It reads at most ${facts.max_model_len} tokens.` : "";
  const found = [];
  if (usage?.truncated_inputs) {
    found.push(`${some(usage.truncated_inputs, "input")} cut, so the model read only a part.${limit}`);
  } else if (parameters?.truncate === true && usage?.truncated_inputs === undefined) {
    found.push(`The input may have been cut: that was allowed, and this model does not say.${limit}`);
  }
  const unfinished = outputs.filter((output) => output?.finish_reason === "length").length;
  if (unfinished) found.push(`${some(unfinished, "text")} cut off at the token limit.`);
  return found;
}
