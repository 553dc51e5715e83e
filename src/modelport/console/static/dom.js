// All text reaches the page through here or `textContent`, and so never as markup.

export const byId = (id) => document.getElementById(id);

export function el(tag, attributes = {}, ...children) {
  const node = ["svg", "path"].includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter((child) => child !== null && child !== undefined));
  return node;
}

// What has not changed is left alone, so that a selection in it survives.
export function update(parent, nodes) {
  const same = (node, at) => node.isEqualNode(parent.childNodes[at]);
  if (nodes.length !== parent.childNodes.length || !nodes.every(same)) {
    parent.replaceChildren(...nodes);
  }
}

export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

let fields = 0;

export function field(label, control, ...more) {
  control.id = `field-${++fields}`;
  return el("div", { class: "field" }, el("label", { for: control.id }, label), control, ...more);
}

export function figure(value) {
  if (value === null) return "\u2013";
  const digits = value >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 };
  return value.toLocaleString("en", digits);
}
