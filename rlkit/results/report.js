// The page as a whole. It computes no statistics: it picks among those that report_data.py gives.

const PHASES = {
  policy: "#56b4e9",
  env: "#e69f00",
  process: "#4cc3a0",
  optimise: "#dba1c1",
  evaluate: "#f0e442",
  other: "#c4cad1",
};

// The panels of the column: the aggregate over envs if it has one, and then the others.
function panelsOf(column, view) {
  return ["aggregate", view.statistic === "iqm" ? "iqm" : "mean"].flatMap((kind) => {
    const isAggregate = kind === "aggregate";
    const [table, charts] = [
      column.tables[kind],
      column.charts[isAggregate ? kind : kind + view.x],
    ];
    const groups = (table?.rows ?? [])
      .map(([about, final, highest, lowest], i) => ({
        ...data.parts[about],
        id: kind + i,
        final,
        rank: view.order === "lowest" ? lowest : highest,
        curve: charts?.curves[i],
      }))
      .filter((group) => group.runs.some((place) => isShown(runs[place], view)));
    const isThere = (label) => groups.some((group) => group.label === label);
    const titles = groups.filter((group) => group.final).map((group) => group.panel);
    return [...new Set(titles)].map((panel) => ({
      isAggregate,
      title: isAggregate ? "All envs in one score" : panel,
      groups: groups.filter((group) => group.panel === panel),
      labels: charts?.labels ?? [view.x, view.y],
      limits: new Map(charts?.limits).get(panel),
      caption: table.caption,
      pairs: table.pairs.filter((pair) => isThere(pair.group) && isThere(pair.beats)),
      chart: element("div", { className: "chart" }),
      notice: element("p", { className: "note notice" }),
    }));
  });
}

function drawPanels(panels, view) {
  const cards = panels.map(({ isAggregate, title, groups, caption, pairs, chart, notice }) => {
    const tables = [legendTable(chart, groups, view), ...(pairs.length ? pairsTable(pairs) : [])];
    const isCrowded = groups.length > 8;
    return element(
      "section",
      { className: `card ${isAggregate ? "aggregate" : ""} ${isCrowded ? "crowded" : ""}` },
      element("h3", {}, title),
      element("p", { className: "note" }, isAggregate ? `${caption} Filters change no score.` : ""),
      notice,
      chart,
      element("div", { className: "tables" }, ...tables),
    );
  });
  const focused = document.activeElement.id;
  document.querySelectorAll(".js-plotly-plot").forEach((old) => Plotly.purge(old));
  byId("panels").replaceChildren(...cards);
  for (const panel of panels) drawChart(panel, view);
  byId(focused)?.focus({ preventScroll: true });
}

function timeBar({ seconds }) {
  const total = Object.values(seconds).reduce((sum, part) => sum + part, 0);
  const parts = Object.entries(total ? seconds : {}).map(([phase, part]) => {
    const share = (100 * part) / total;
    const title = `${phase}: ${short(part)} s (${Math.round(share)}%)`;
    const style = `width: ${share}%; background: ${PHASES[phase]}`;
    return element("i", { title, style }, share >= 9 ? `${Math.round(share)}%` : "");
  });
  return element("div", { className: "bar" }, ...parts);
}

function drawRuns(column, view) {
  const names = emphasiser(runs.map((run) => run.name));
  const columns = [
    ["", "run", (run) => element("div", {}, ...names(run.name))],
    ["", "state", (run) => flag("div", run.note || run.status || "")],
    ["number", "final", (run) => run.final ?? ""],
    ["number", "time", (run) => run.duration],
    ["", "shares of the time", timeBar],
  ];
  for (const { name } of data.keys.filter(({ name }) => name !== "folder"))
    columns.push(["", name, (run) => element("div", {}, run.settings.get(name) ?? "")]);
  const shown = runs
    .map((run, place) => ({ ...run, ...data.parts[column.runs[place]] }))
    .filter((run) => isShown(run, view));
  byId("runs").replaceChildren(
    tableOf("", columns, shown, (run) => ({ className: STANDINGS[run.standing] })),
  );
  byId("count").textContent = `${shown.length} of ${runs.length} run${runs.length > 1 ? "s" : ""}`;
}

let drawnAddress = null;
function draw() {
  const view = currentView();
  showChoices(view);
  if (drawnAddress === location.hash) return;
  drawnAddress = location.hash;
  const column = data.columns.find(({ name }) => name === view.y);
  const leftOut = column.notices.flatMap(([x, part]) =>
    x && x !== view.x ? [] : data.parts[part],
  );
  const notices = [...new Set([...view.notices, ...data.notices, ...leftOut])];
  byId("problems").replaceChildren(...notices.map((notice) => element("li", {}, notice)));
  drawRuns(column, view);
  const panels = panelsOf(column, view);
  byId("caption").textContent = panels.at(-1)?.caption ?? "No run that is shown has this column.";
  byId("smoothing").hidden = view.smooth === 1;
  drawPanels(panels, view);
}

for (const [phase, color] of Object.entries(PHASES)) {
  if (!runs.some((run) => phase in run.seconds)) continue;
  byId("phases").append(
    element("span", {}, element("i", { style: `background: ${color}` }), phase),
  );
}
makeControls();
draw();
addEventListener("hashchange", draw);
addEventListener("pageshow", draw); // after Back, a browser may have restored old values in the controls
