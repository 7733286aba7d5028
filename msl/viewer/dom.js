// Builds elements. Text only ever enters the page as text nodes and attribute values.

const INK = "#1b2430";
const MUTED = "#5b6675";
const FAULT = "#c43e00";
const LEVEL_COLOURS = { fault: "#b83a00", warning: "#7d5400", note: MUTED, verified: "#00604a" };
const LINE_HEIGHT = 17;

const byId = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const range = (length, first = 0) => Array.from({ length }, (_, n) => first + n);
const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (typeof value === "number") node.setAttribute(name, Math.round(value * 100) / 100);
    else if (value !== null && value !== undefined) node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}

function html(name, attributes = {}, ...children) {
  return fill(document.createElement(name), attributes, children);
}

function svg(name, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", name), attributes, children);
}

function text(words, x, y, attributes = {}) {
  return svg("text", { x, y, ...attributes }, String(words));
}

// A `text` with a `tspan` for each line. It breaks between words, and within one that is too long.
function paragraph(words, x, y, width, attributes = {}) {
  const ruler = html("canvas").getContext("2d");
  ruler.font = `${attributes["font-weight"] ?? 400} 13px ${getComputedStyle(document.body).fontFamily}`;
  const fits = (line) => ruler.measureText(line).width <= width;
  const lines = [""];
  for (const piece of words.split(/(?<= )/).flatMap((word) => (fits(word) ? [word] : [...word]))) {
    if (fits(lines.at(-1) + piece)) lines[lines.length - 1] += piece;
    else lines.push(piece);
  }
  const rows = lines.map((line, n) => svg("tspan", { x, y: y + n * LINE_HEIGHT }, line));
  return svg("text", { "font-size": 13, ...attributes }, rows);
}

function show(parent, ...children) {
  parent.replaceChildren();
  fill(parent, {}, children);
}

function formatTime(microseconds, digits = 4) {
  const [unit, name] = [[1e6, "s"], [1e3, "ms"]].find(([u]) => microseconds >= u) ?? [1, "µs"];
  return `${Number((microseconds / unit).toPrecision(digits))} ${name}`;
}
