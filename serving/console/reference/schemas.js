// JSON Schemas as tables of fields.

import { h } from "../common/dom.js";
import { prose } from "../common/widgets.js";

/** Its content is made when it is first opened, as schemas can be deep. */
export function lazy(summary, content) {
  const node = h("details", h("summary", summary));
  node.addEventListener("toggle", () => node.append(h("div.stack", content())), { once: true });
  return node;
}

const nameOf = ({ $ref }) => $ref.split("/").pop();
const unique = (items) => [...new Set(items)];

/** The schema of a table's values. */
const valuesOf = ({ additionalProperties, patternProperties = {} }) =>
  [additionalProperties, ...Object.values(patternProperties)].find(
    (values) => values?.constructor === Object,
  );

export function schemaDrawer(schemas) {
  const resolved = (schema) => (schema.$ref ? schemas[nameOf(schema)] : schema);

  /** The words for each form that a value may have. */
  function forms(schema) {
    if (schema.$ref) return resolved(schema).properties ? [nameOf(schema)] : forms(resolved(schema));
    if (schema.anyOf) return unique(schema.anyOf.flatMap(forms));
    if (schema.enum || "const" in schema)
      return (schema.enum ?? [schema.const]).map((each) => JSON.stringify(each));
    if (schema.prefixItems) return [`[${schema.prefixItems.map(type).join(", ")}]`];
    if (schema.type === "array") return [container("list", "list of", schema.items)];
    if (schema.type === "object") return [container("object", "map of", valuesOf(schema))];
    return [schema.format === "binary" ? "file" : (schema.type ?? "any")];
  }

  function container(ofAnything, prefix, content = {}) {
    const inner = type(content);
    if (inner === "any") return ofAnything;
    return forms(content).length > 1 ? `${prefix} (${inner})` : `${prefix} ${inner}`;
  }

  const type = (schema) => forms(schema).join(" or ");

  /** Every object with fields that a schema is, may be, or holds. */
  function objects(schema) {
    const own = resolved(schema);
    if (own.properties) return [own];
    return unique([...(own.anyOf ?? []), own.items, valuesOf(own)].filter(Boolean).flatMap(objects));
  }

  const variants = (schema, isSent) =>
    objects(schema).map((object) => lazy(`Fields of ${object.title}`, () => fields(object, isSent)));

  function property(name, schema, isRequired, isSent) {
    const hasDefault = isSent && schema.default != null;
    return h(
      "div.property",
      h("span", h("code", name), isSent && isRequired && h("small", " required")),
      h("span.muted", type(schema), hasDefault && `; default ${JSON.stringify(schema.default)}`),
      h("span", prose(schema.description ?? schema.anyOf?.[0].description)),
      variants(schema, isSent),
    );
  }

  function fields(object, isSent) {
    const { properties, description } = object;
    const required = object.required ?? object["x-model-requires"] ?? [];
    const names = unique([...(isSent ? required : []), ...Object.keys(properties)]);
    const rows = names.map((name) => property(name, properties[name], required.includes(name), isSent));
    return [description && h("p", prose(description)), h("div", rows)];
  }

  return {
    body(schema, isSent = false) {
      const own = resolved(schema);
      return own.properties ? fields(own, isSent) : [h("p.muted", type(schema)), variants(schema, isSent)];
    },
    parameters: (listed) =>
      h(
        "div",
        listed.map(({ name, schema, required }) => property(name, schema, required, true)),
      ),
  };
}
