"use strict";
// Labels and numbers as text on the page.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

// Strings among the children become text nodes, never markup.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Plotly reads a few HTML tags, links among them, in every label.
const asText = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const wrapped = (text, width) =>
  (text.match(new RegExp(`.{1,${width}}(?= |$)|.{1,${width}}`, "gsu")) ?? [])
    .map(asText)
    .join("<br>");
const short = (value) => (value === undefined ? "" : String(Number(value.toPrecision(5))));
const counted = (n, noun) => `${n} ${noun}${n === 1 ? "" : "s"}`;

// As natural_order in text.py: 1e-05 comes before 0.1, and run9 before run10.
function inNaturalOrder(a, b) {
  const [left, right] = [a, b].map((text) =>
    text
      .split(/((?:(?<![\p{L}\p{N}_])-)?\d+\.?\d*(?:e[-+]?\d+)?)/u)
      .map((part, i) => (i % 2 ? Number(part) : part)),
  );
  const place = left.findIndex((part, i) => i < right.length && part !== right[i]);
  return place < 0 ? left.length - right.length : left[place] < right[place] ? -1 : 1;
}

// As format_interval in comparison_table.py.
function formatInterval({ n, center, low, high }) {
  const size = Math.max(...[center, low, high].map(Math.abs)) || 1;
  const digits = Math.max(0, 3 - Math.floor(Math.log10(size)));
  const format = (value) => {
    if (size < 1e-3 || size >= 1e9) return value.toExponential(3).replace(/e(.)(\d)$/, "e$10$2");
    // Python rounds an exact half to the even digit, and toFixed away from zero.
    const isHalf = Math.abs(value * 2 ** (digits + 1)) % 2 === 1;
    return (isHalf ? (2 * Math.round((value * 10 ** digits) / 2)) / 10 ** digits : value).toFixed(
      digits,
    );
  };
  return format(center) + (n > 1 ? ` [${format(low)}, ${format(high)}]` : "");
}

// A function from a label to its nodes. Where long labels have most of their text in common, the
// words that differ are bold, and with `shorten` an ellipsis stands for long stretches of the rest.
function emphasiser(labels, shorten = false) {
  const plain = (label) => [label];
  if (labels.length < 2 || labels.every((label) => label.length <= 40)) return plain;
  // A key stays with a value that follows it directly, as equal values may belong to other keys.
  const WORD = /((?:[\p{L}_]+=)?-?(?:\d+\.\d+|[\p{L}\p{N}]+)(?:e?[-+]\d+)?)/u;
  const wordSets = labels.map((label) => new Set(label.split(WORD)));
  const shared = new Set([...wordSets[0]].filter((word) => wordSets.every((set) => set.has(word))));
  // Shared text and differing words in turn.
  const pieces = (label) => {
    const found = [""];
    label.split(WORD).forEach((word, i) => {
      if (i % 2 && !shared.has(word)) found.push(word, "");
      else found[found.length - 1] += word;
    });
    return found;
  };
  const differing = labels.flatMap((label) => pieces(label).filter((_, i) => i % 2));
  if (differing.join("").length > labels.join("").length / 2) return plain;
  const elided = (text, i) => (i % 2 ? text : text.replace(/^(.{6}).{8,}(.{10})$/su, "$1…$2"));
  const texts = new Set(labels.map((label) => pieces(label).map(elided).join("")));
  const shown = shorten && texts.size === new Set(labels).size ? elided : (text) => text;
  return (label) =>
    pieces(label).map((text, i) => (i % 2 ? element("b", {}, text) : shown(text, i)));
}
