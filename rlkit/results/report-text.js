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

const flag = (tag, text) => element(tag, { className: "flag" }, text);

// Plotly reads a few HTML tags, links among them, in every label.
const asText = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const wrapped = (text, width) =>
  (text.match(new RegExp(`.{1,${width}}(?= |$)|.{1,${width}}`, "gsu")) ?? [])
    .map(asText)
    .join("<br>");
const short = (value) => String(Number(value.toPrecision(5)));

// A function from a label to its nodes. Where long labels have most of their text in common, the
// words that differ are bold.
function emphasiser(labels) {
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
  return (label) => pieces(label).map((text, i) => (i % 2 ? element("b", {}, text) : text));
}
