// Building and updating the page. A string only ever becomes a text node or an attribute's value.

const SVG = new Set(["svg", "path", "line", "rect", "text"]);

/** `h("a.big", {href}, "text", child)`. The attributes are optional; null and false are left out. */
export function h(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  const node = SVG.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) node.setAttribute("class", classes.join(" "));
  const attributes = parts[0]?.constructor === Object ? parts.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else if (value != null && value !== false) node.setAttribute(name, value === true ? "" : value);
  }
  for (const child of nodes(parts)) node.append(child);
  return node;
}

function nodes(parts) {
  return parts
    .flat(Infinity)
    .filter((part) => part != null && part !== false && part !== "")
    .map((part) => (part instanceof Node ? part : new Text(String(part))));
}

/**
 * Give `parent` these children by changing the ones it has, so that focus and selection survive.
 * A node with a `data-key` only ever stands for that key: a focused button must not change its target.
 */
export function patch(parent, ...children) {
  const hadFocus = parent.contains(document.activeElement);
  const identity = (node) => `${node.nodeName} ${node.dataset?.key}`;
  const present = Map.groupBy(parent.childNodes, identity);
  const pairs = nodes(children).map((node) => [present.get(identity(node))?.shift(), node]);
  for (const unwanted of [...present.values()].flat()) unwanted.remove();
  let next = parent.firstChild;
  for (const [old, node] of pairs) {
    if (old && old === next) next = next.nextSibling;
    else parent.insertBefore(old ?? node, next);
    if (old) update(old, node);
  }
  if (hadFocus && !parent.contains(document.activeElement)) {
    parent.tabIndex = -1;
    parent.focus({ preventScroll: true });
  }
}

function update(old, node) {
  if (old instanceof Text) return old.data === node.data || (old.data = node.data);
  for (const name of old.getAttributeNames()) {
    if (!["open", "tabindex", "aria-busy"].includes(name) && !node.hasAttribute(name))
      old.removeAttribute(name);
  }
  for (const { name, value } of node.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  old.onclick = node.onclick;
  return patch(old, [...node.childNodes]);
}

export function replace(parent, ...children) {
  parent.replaceChildren(...nodes(children));
}
