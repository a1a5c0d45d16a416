// The API reference, drawn from the OpenAPI description.

import { base, get } from "../common/api.js";
import { h, replace } from "../common/dom.js";
import { card, prose } from "../common/widgets.js";
import { examplesOf } from "./examples.js";
import { lazy, schemaDrawer } from "./schemas.js";

export function referenceView() {
  const sections = h("div.stack");
  const search = h("input", { type: "search", placeholder: "Find a route", "aria-label": "Find a route" });
  const nothing = h("p.muted", { hidden: true }, "No route has those words.");

  function filter() {
    const words = search.value.toLowerCase().split(/\s+/);
    for (const operation of sections.querySelectorAll(".operation")) {
      operation.hidden = !words.every((word) => operation.dataset.words.includes(word));
    }
    for (const group of sections.children) group.hidden = !group.querySelector(".operation:not([hidden])");
    nothing.hidden = [...sections.children].some((group) => !group.hidden);
  }

  async function refresh() {
    if (sections.hasChildNodes()) return;
    const { tags, paths, components } = await get("openapi.json");
    const operations = Object.entries(paths).flatMap(([path, methods]) =>
      Object.entries(methods).map(([method, operation]) => ({ path, method, ...operation })),
    );
    const draw = schemaDrawer(components.schemas);
    const rows = (tag) => operations.filter(({ tags }) => tags[0] === tag).map((each) => row(each, draw));
    replace(
      sections,
      tags.map(({ name }) => card(name, h("div", rows(name)))),
    );
    search.oninput = filter;
    filter();
  }

  const intro = h(
    "p.muted",
    "Paths are under ",
    h("code", base),
    ". If the server has a token, send it or a key's as ",
    h("code", "Authorization: Bearer TOKEN"),
    ". Beside each route is the lowest role that may use it. For tools, the same is in ",
    h("a", { href: "openapi.json" }, "openapi.json"),
    ".",
  );
  const heading = h("div.heading", h("h1", "API"), search);
  return { title: "API", node: h("div.stack", heading, intro, sections, nothing), refresh };
}

function row(operation, draw) {
  const { method, path, summary = "", tags, security } = operation;
  const line = [
    h(`span.method.${method}`, method.toUpperCase()),
    h(
      "code",
      path.split(/(?=\/)/).map((part) => [h("wbr"), part]),
    ),
    h("span.muted", prose(summary)),
    h("span.badge.plain", security[0]?.token[0] ?? "open"),
  ];
  const words = [method, path, summary, ...tags].join(" ").toLowerCase();
  return h(
    "div.operation",
    { "data-words": words },
    lazy(line, () => details(operation, draw)),
  );
}

function details(operation, draw) {
  const { description, parameters, requestBody, responses } = operation;
  const { default: failure, ...successes } = responses;
  const answers = Object.values(successes)[0].content;
  const query = parameters.filter((parameter) => parameter.in === "query");
  return [
    h("p.muted", prose(description)),
    examplesOf(operation, answers),
    query.length > 0 && [h("h3", "Query"), draw.parameters(query)],
    bodies("Request", requestBody?.content ?? {}, (schema) => draw.body(schema, true)),
    bodies(`Answer, ${Object.keys(successes).join(" or ")}`, answers, draw.body),
    lazy("Error", () => draw.body(failure.content["application/json"].schema)),
  ];
}

function bodies(title, content, drawBody) {
  return Object.entries(content).map(([mediaType, { schema, "x-events": events }]) => [
    h("h3", `${title} `, h("small", mediaType)),
    events && h("p", "Each event's data is JSON, in one of these forms."),
    drawBody(events ?? schema),
  ]);
}
