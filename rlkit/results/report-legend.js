// A panel's table of groups, which is also the legend of its chart.

const MARKER_PATHS = {
  circle: "M-4,0a4,4 0 1,0 8,0a4,4 0 1,0 -8,0",
  square: "M-4,-4h8v8h-8z",
  "triangle-up": "M-5,4h10l-5,-9z",
  diamond: "M-5,0l5,-5l5,5l-5,5z",
  "triangle-down": "M-5,-4h10l-5,9z",
  cross: "M-5,-2h3v-3h4v3h3v4h-3v3h-4v-3h-3z",
  x: "M0,-2l3,-3l2,2l-3,3l3,3l-2,2l-3,-3l-3,3l-2,-2l3,-3l-3,-3l2,-2z",
};

function swatch({ color, dashes, marker }) {
  const shape = (tag, attributes) => {
    const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
    return made;
  };
  const picture = shape("svg", { viewBox: "-22 -6 44 12", width: 44, height: 12 });
  picture.append(
    shape("path", {
      d: "M-22,0h44",
      stroke: color,
      "stroke-width": 2,
      "stroke-dasharray": dashes || "none",
    }),
  );
  if (marker) picture.append(shape("path", { d: MARKER_PATHS[marker], fill: color }));
  return picture;
}

function notesOf({ runs, members }, view) {
  const envs = new Set(runs.map((run) => run.env).filter(Boolean));
  const statuses = runs.filter((run) => run.isUnfinished).map((run) => run.status);
  const counts = [
    ...[...new Set(statuses)].map((status) => [
      statuses.filter((other) => other === status).length,
      `unfinished (${status})`,
    ]),
    [runs.length - members.length, "without a value"],
    [members.filter(({ run }) => run.columns.get(view.y).breaksOff).length, "ending in nan or inf"],
  ];
  const notes = counts.filter(([n]) => n).map(([n, text]) => `${n} ${text}`);
  return [...notes, ...(envs.size > 1 ? [`raw values of ${envs.size} envs pooled`] : [])].join(
    ", ",
  );
}

// Pointing at a row brings out its curve, and a click on its swatch hides or shows the curve.
function legendTable(chart, curves, view) {
  const emphasised = emphasiser(curves.map((curve) => curve.label));
  const bringOut = (curve) =>
    chart.querySelectorAll(".scatterlayer .trace").forEach((trace) => {
      const isOther = curve && !trace.getAttribute("class").includes(`curve${curve.style.index}-`);
      trace.classList.toggle("faded", Boolean(isOther));
    });
  const sign = { label: 0, highest: -1, lowest: 1 }[view.order];
  const rank = ({ final }) => (sign && !final.n ? Number.MAX_VALUE : sign * final.center || 0);
  const rows = [...curves]
    .sort((a, b) => rank(a) - rank(b))
    .map((curve) => {
      const isHidden = view.hide.has(curve.label);
      const onclick = () => goTo(addressWith({ hide: toggled(currentView().hide, curve.label) }));
      const button = { onclick, title: isHidden ? "Show this curve" : "Hide this curve" };
      return element(
        "tr",
        {
          className: isHidden ? "hidden" : "",
          onmouseenter: () => bringOut(curve),
          onmouseleave: () => bringOut(null),
        },
        element("td", {}, element("button", button, swatch(curve.style))),
        element(
          "td",
          { className: "label" },
          element(
            "span",
            { className: "legendtext" },
            ...emphasised(curve.label),
            " ",
            element(
              "span",
              { className: curve.isSound ? "count" : "count unfinished" },
              `(${curve.count})`,
            ),
          ),
          element("div", { className: "notes unfinished" }, notesOf(curve, view)),
        ),
        element("td", { className: "final" }, curve.final.n ? formatInterval(curve.final) : ""),
      );
    });
  const header = element(
    "tr",
    {},
    element("th", {}),
    element("th", {}, "group"),
    element("th", { className: "final" }, "final"),
  );
  return element("div", { className: "groups" }, element("table", {}, header, ...rows));
}
