// A conversation, drawn.

import { h, patch, replace } from "../../common/dom.js";
import { bytesOf } from "../controls.js";
import { written } from "./turns.js";

const ENDINGS = {
  length: "Cut off at the token limit.",
  stopped: "Stopped by you, so it is not whole.",
  interrupted: "Stopped when you left or reloaded the page, so it is not whole.",
  broken: "It broke off, so it is not whole.",
};
const AT_END_PIXELS = 4;

/** With `isChat` false, each answer continues its turn's text. */
export function transcript(isChat) {
  const node = h("div.transcript", { role: "log", "aria-label": "Transcript", tabindex: 0 });
  const toEnd = () => (node.scrollTop = node.scrollHeight);

  /** Follow what `change` adds, unless the reader has scrolled up. */
  function following(change) {
    const height = node.scrollHeight;
    const wasAtEnd = height - node.scrollTop - node.clientHeight < AT_END_PIXELS;
    change();
    if (wasAtEnd && node.scrollHeight !== height) toEnd();
  }

  /** Draw a turn. Gives the function that draws its answer again, as it is written and when it ends. */
  function add(turn, isWriting = false) {
    const answer = answerBubble(turn.answer, !isChat && turn.text);
    answer.update(isWriting);
    node.append(...(isChat ? userBubbles(turn, toEnd) : []), answer.node);
    if (isWriting) toEnd();
    return (goesOn) => following(() => answer.update(goesOn));
  }

  function show(turns) {
    replace(node);
    for (const turn of turns) add(turn);
    requestAnimationFrame(toEnd); // It may not be in the page yet.
  }

  return { node, add, show };
}

function userBubbles({ text, pictures, results }, onPicture) {
  function picture({ name, url }) {
    const type = url.slice("data:".length, url.indexOf(";"));
    const src = URL.createObjectURL(new Blob([bytesOf(url)], { type }));
    function onload() {
      URL.revokeObjectURL(src);
      onPicture();
    }
    return h("img", { src, alt: name, onload });
  }
  const bubbles = results.map(({ content }) =>
    h("div.user", h("p.mono", content), h("small", "The tool's result")),
  );
  if (text || pictures.length) bubbles.push(h("div.user", pictures.map(picture), h("p", text)));
  return bubbles;
}

function answerBubble(answer, prompt) {
  const [text, reasoning] = [new Text(), new Text()];
  const thoughts = h("details", h("summary", "Its reasoning"), h("div.muted", reasoning));
  const rest = h("div.rest");

  function update(isWriting) {
    // Appending keeps a selection, and a screen reader does not start again.
    text.appendData(answer.text.slice(text.length));
    reasoning.appendData(answer.reasoning.slice(reasoning.length));
    thoughts.hidden = !answer.reasoning;
    const ending = !isWriting && ENDINGS[answer.ending];
    patch(
      rest,
      answer.calls.map((call) => h("p.mono", written(call))),
      ending && h("small.unfinished", ending),
      answer.hasOtherChoices &&
        h("small.unfinished", "This is the first of several choices. curl gives them all."),
      h("small", answer.version, isWriting && " …"),
    );
  }
  return { node: h("div", thoughts, h("p", prompt && h("strong", prompt), text), rest), update };
}
