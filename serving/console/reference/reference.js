// The API reference, drawn from the OpenAPI description.

import { base, get } from "../common/api.js";
import { h, replace } from "../common/dom.js";
import { card } from "../common/widgets.js";

export function referenceView() {
  const sections = h("div.stack");
  async function refresh() {
    if (sections.hasChildNodes()) return;
    const { paths, components } = await get("openapi.json");
    const operations = Object.entries(paths).flatMap(([path, methods]) =>
      Object.entries(methods).map(([method, operation]) => ({ path, method, ...operation })),
    );
    const draw = operationDrawer(components.schemas);
    const groups = [...Map.groupBy(operations, ({ tags }) => tags[0])];
    replace(
      sections,
      groups.map(([tag, group]) => card(tag, h("div", group.map(draw)))),
    );
  }
  const link = h("a", { href: "openapi.json" }, "openapi.json");
  const intro = h(
    "p.muted",
    "Paths are under ",
    h("code", base),
    ". Send a token as ",
    h("code", "Authorization: Bearer TOKEN"),
    ". For tools, the same is in ",
    link,
    ".",
  );
  return { title: "API", node: h("div.stack", h("h1", "API"), intro, sections), refresh };
}

/** Its content is made when it is first opened, as schemas can be deep. */
function lazy(summary, content) {
  const node = h("details", h("summary", summary));
  node.addEventListener("toggle", () => node.append(h("div.stack", content())), { once: true });
  return node;
}

const prose = (text = "") => text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));

function operationDrawer(schemas) {
  const resolved = (schema) => (schema.$ref ? schemas[schema.$ref.split("/").pop()] : schema);

  function type(schema) {
    if (schema.$ref)
      return resolved(schema).properties ? schema.$ref.split("/").pop() : type(resolved(schema));
    if (schema.anyOf) return schema.anyOf.map(type).join(" or ");
    if (schema.enum || "const" in schema)
      return (schema.enum ?? [schema.const]).map((each) => JSON.stringify(each)).join(" or ");
    if (schema.type === "array" && schema.items) return `list of ${type(schema.items)}`;
    return schema.format === "binary" ? "file" : (schema.type ?? "any");
  }

  /** The object that a schema is, may be, or lists. */
  function object(schema) {
    const own = resolved(schema);
    return own.properties ? own : [...(own.anyOf ?? []), own.items].filter(Boolean).map(object).find(Boolean);
  }

  function property(name, schema, isRequired, isSent) {
    const inner = object(schema);
    const usual = schema.default == null ? null : JSON.stringify(schema.default);
    return h(
      "div.property",
      h("span", h("code", name), isSent && isRequired && h("small", " required")),
      h("span.muted", type(schema), isSent && usual && `; default ${usual}`),
      h("span", prose(schema.description ?? schema.anyOf?.[0].description)),
      inner && lazy(`Fields of ${name}`, () => fields(inner, isSent)),
    );
  }

  function fields({ properties, required = [], description }, isSent) {
    const names = [...new Set([...required, ...Object.keys(properties)])];
    const rows = names.map((name) => property(name, properties[name], required.includes(name), isSent));
    return [description && h("p", prose(description)), h("div", rows)];
  }

  function bodies(title, content = {}, isSent = false) {
    return Object.entries(content).map(([mediaType, { schema }]) => [
      h("h3", `${title} `, h("small", mediaType)),
      object(schema) ? fields(object(schema), isSent) : h("p.muted", type(schema)),
    ]);
  }

  function details({ parameters, requestBody, responses, security }) {
    const { default: failure, ...successes } = responses;
    const inQuery = parameters.filter((each) => each.in === "query");
    const rows = inQuery.map(({ name, schema, required }) => property(name, schema, required, true));
    return [
      !security.length && h("p.muted", "It needs no token."),
      rows.length > 0 && [h("h3", "Query"), h("div", rows)],
      bodies("Request", requestBody?.content, true),
      bodies(`Answer, ${Object.keys(successes).join(" or ")}`, Object.values(successes)[0].content),
      bodies("Error", failure.content),
    ];
  }

  return (operation) => {
    const { method, path, summary } = operation;
    const line = [
      h(`span.method.${method}`, method.toUpperCase()),
      h("code", path),
      h("span.muted", prose(summary ?? "")),
    ];
    return h(
      "div.operation",
      lazy(line, () => details(operation)),
    );
  };
}
