// Builds and updates elements. A string only ever becomes a text node, so no name can be markup.

const HANDLERS = /** @type {const} */ (["onclick", "onchange", "oninput", "onkeydown", "onsubmit"]);

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
export function h(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

/** @type {(tag: string, attributes?: Attributes, ...children: Child[]) => SVGElement} */
export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/**
 * @template {Element} Made
 * @param {Made} element
 * @param {Attributes} attributes
 * @param {Child} children
 */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") Reflect.set(element, name, value);
    else if (value === true) element.setAttribute(name, "");
    else if (value || value === 0 || value === "") element.setAttribute(name, String(value));
  }
  element.append(...nodes(children));
  return element;
}

/** @type {(child: Child) => Node[]} */
function nodes(child) {
  if (Array.isArray(child)) return child.flatMap(nodes);
  if (!child) return [];
  return [typeof child === "string" ? document.createTextNode(child) : child];
}

/**
 * Changes only what differs, so that a poll keeps focus, selection, scrolling and typed text.
 * Siblings are matched by tag and `data-key`, and otherwise in order.
 * @type {(parent: Element, content: Child) => void}
 */
export function patch(parent, content) {
  /** @type {Map<string, Node[]>} */
  const unmatched = Map.groupBy(parent.childNodes, identity);
  const wanted = nodes(content).map((fresh) => {
    const old = unmatched.get(identity(fresh))?.shift();
    if (old) update(old, fresh);
    return old ?? fresh;
  });
  for (const unused of [...unmatched.values()].flat()) parent.removeChild(unused);
  wanted.forEach((node, index) => {
    const there = parent.childNodes[index] ?? null;
    if (there !== node) parent.insertBefore(node, there);
  });
}

/** @type {(node: Node) => string} */
function identity(node) {
  return `${node.nodeName} ${node instanceof Element ? node.getAttribute("data-key") : ""}`;
}

/** @type {(old: Node, fresh: Node) => void} */
function update(old, fresh) {
  if (!(old instanceof Element && fresh instanceof Element)) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of old.getAttributeNames()) {
    // Whether a `details` is open is the user's choice.
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  for (const name of HANDLERS) Reflect.set(old, name, Reflect.get(fresh, name));
  const wanted = fresh instanceof HTMLSelectElement ? fresh.value : null;
  patch(old, [...fresh.childNodes]);
  // A browser chooses an option by itself when options come, go or move.
  if (old instanceof HTMLSelectElement && wanted !== null && old.value !== wanted)
    old.value = wanted;
}

/**
 * The fields of the form that an event reached. The browser must not send the form itself.
 * @type {(event: Event) => Record<string, string>}
 */
export function submitted(event) {
  event.preventDefault();
  const fields = new FormData(/** @type {HTMLFormElement} */ (event.currentTarget));
  return Object.fromEntries([...fields].map(([name, value]) => [name, String(value)]));
}
