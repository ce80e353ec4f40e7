// A panel's table of groups, which is also the legend of its chart.

const STANDINGS = ["sound", "incomplete", "unsound"];
const GLYPHS = "●■▲◆▼✚✕"; // the MARKERS of styles.py

// Only the colours and dashes of styles.py go into this markup.
const swatch = ({ color, dashes, marker, index }) =>
  `<svg viewBox="-22 -6 44 12" width="44" height="12" fill="${color}">` +
  `<path d="M-22,0h44" stroke="${color}" stroke-width="2" stroke-dasharray="${dashPattern(dashes)}"/>` +
  `<text y="4" text-anchor="middle">${marker ? GLYPHS[index % GLYPHS.length] : ""}</text></svg>`;

// Each column is a class, a heading, and a function from an item to its cell's nodes.
function tableOf(className, columns, items, propertiesOf = () => ({})) {
  const header = columns.map(([className, heading]) => element("th", { className }, heading));
  const cells = (item) =>
    columns.map(([className, , nodes]) => element("td", { className }, ...[nodes(item)].flat()));
  const rows = items.map((item) => element("tr", propertiesOf(item), ...cells(item)));
  return element("table", { className }, element("tr", {}, ...header), ...rows);
}

// Pointing at a row brings out its curve, and a click on its swatch hides or shows the curve.
function legendTable(chart, groups, view) {
  const emphasised = emphasiser(groups.map((group) => group.label));
  const bringOut = (group) =>
    chart.querySelectorAll(".scatterlayer .trace").forEach((trace) => {
      const isOther = group && !trace.getAttribute("class").includes(`curve${group.style.index}-`);
      trace.classList.toggle("faded", Boolean(isOther));
    });
  const ordered = view.order === "label" ? groups : [...groups].sort((a, b) => a.rank - b.rank);
  const button = ({ id, label, style }) =>
    element("button", {
      id: `legend${id}`, // by which it gets the focus back
      title: view.hide.has(label) ? "Show this curve" : "Hide this curve",
      innerHTML: swatch(style),
      onclick: () => goTo(addressWith({ hide: toggled(currentView().hide, label) })),
    });
  const describe = ({ label, count, notes }) => [
    element(
      "span",
      { className: "legendtext" },
      ...emphasised(label),
      " ",
      flag("span", `(${count})`),
    ),
    flag("div", notes),
  ];
  const columns = [
    ["number rank", "rank", (group) => group.rank],
    ["", "", button],
    ["", "group", describe],
    ["number", "steps", (group) => group.steps],
    ["number final", "final", (group) => group.final],
  ];
  return tableOf("groups", columns, ordered, (group) => ({
    className: `${STANDINGS[group.standing]} ${view.hide.has(group.label) ? "hidden" : ""}`,
    onmouseenter: () => bringOut(group),
    onmouseleave: () => bringOut(null),
  }));
}

function pairsTable(pairs) {
  const columns = ["group", "beats", "probability"].map((key) => [key, key, (pair) => pair[key]]);
  return [tableOf("pairs", columns, pairs), element("p", { className: "note" }, data.pairsCaption)];
}
