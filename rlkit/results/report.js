"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const runs = data.runs.map((run) => ({
  ...run,
  settings: new Map(run.settings),
  columns: new Map(run.columns),
}));
const groupBy = new Set(data.groupBy);
const hidden = new Map(data.keys.map(([key]) => [key, new Set()]));
const inOrder = new Intl.Collator("en", { numeric: true }).compare;
const PHASES = ["policy", "env", "process", "optimise", "evaluate", "other"];
const FONT = { family: "system-ui, sans-serif", size: 13, color: "#1f2328" };
const CONFIG = {
  responsive: true,
  displaylogo: false,
  modeBarButtons: [["toImage", "zoom2d", "pan2d", "resetScale2d"]],
  toImageButtonOptions: { format: "svg" },
};

// Strings among the children become text nodes, never markup.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Plotly reads a few HTML tags, links among them, in every label.
const asText = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const short = (value) => (value === undefined ? "" : String(Number(value.toPrecision(5))));
const counted = (n, noun) => `${n} ${noun}${n === 1 ? "" : "s"}`;

function column(run, name) {
  const bytes = Uint8Array.from(atob(run.columns.get(name)?.values ?? ""), (c) => c.charCodeAt(0));
  return new Float32Array(bytes.buffer);
}

function labelOf(run, keys) {
  const part = (key) => (data.selfEvident.includes(key) ? "" : `${key}=`) + run.settings.get(key);
  const present = keys.filter((key) => run.settings.has(key));
  return present.map(part).join(", ") || keys.map((key) => `no ${key}`).join(", ");
}

function partition(items, label) {
  const parts = new Map();
  for (const item of items) parts.set(label(item), [...(parts.get(label(item)) ?? []), item]);
  return [...parts].sort(([a], [b]) => inOrder(a, b));
}

function checkbox(text, checked, toggle) {
  const onchange = (event) => {
    toggle(event.target.checked);
    draw();
  };
  return element("label", {}, element("input", { type: "checkbox", checked, onchange }), " ", text);
}

function fillControls() {
  const fill = (id, pairs, chosen) =>
    byId(id).append(...pairs.map(([value, text]) => new Option(text, value, false, value === chosen)));
  fill("y", data.columns.map((name) => [name, name]), data.y);
  fill("x", Object.entries(data.axes), data.x);
  fill("split", [["", "(one panel)"], ...data.keys.map(([key]) => [key, key])], data.splitBy);
  for (const [key, values] of data.keys) {
    const toggle = (on) => (on ? groupBy.add(key) : groupBy.delete(key));
    byId("group").append(checkbox(key, groupBy.has(key), toggle));
    const off = hidden.get(key);
    const boxes = values.map((value) =>
      checkbox(value ?? "(not set)", true, (on) => (on ? off.delete(value) : off.add(value))),
    );
    const open = groupBy.has(key) || key === data.splitBy;
    byId("filters").append(element("details", { open }, element("summary", {}, key), ...boxes));
  }
  for (const id of ["y", "x", "statistic", "smooth", "split"]) byId(id).onchange = draw;
  byId("problems").append(...data.problems.map((text) => element("li", {}, `Left out ${text}`)));
}

function groupTraces(label, members, style, statistic) {
  const seeds = members.map(({ run }) => run.settings.get("seed")).filter(Boolean);
  const noun = new Set(seeds).size === seeds.length ? "seed" : "run";
  const name = asText(`${label} (${counted(members.length, noun)})`);
  const shared = { name, legendgroup: name, line: { ...style, width: 2 }, showlegend: false };
  const mode = (n) => (n === 1 ? "markers" : "lines");
  if (statistic === "runs") {
    return members.map(({ run, series }, index) => ({
      ...shared,
      ...series,
      mode: mode(series.x.length),
      line: { ...style, width: 1.2 },
      showlegend: index === 0,
      text: asText(run.name),
      hovertemplate: "%{text}<br>%{x:,}: %{y:.5~g}<extra></extra>",
    }));
  }
  const points = curveOf(members.map(({ series }) => series), statistic);
  const x = points.map((point) => point.x);
  const isWhole = (i) => (points[i]?.n ?? members.length) === members.length;
  const centers = (keep) => points.map((point, i) => (keep(i) ? point.center : null));
  const unhovered = { ...shared, x, mode: "lines", hoverinfo: "skip" };
  const edge = { ...unhovered, line: { width: 0 } };
  const describe = ({ n, center, low, high }) =>
    `${asText(label)}: <b>${short(center)}</b>` +
    (n > 1 ? ` [${short(low)}, ${short(high)}], ${counted(n, noun)}` : "");
  return [
    { ...edge, y: points.map((point) => point.low) },
    { ...edge, y: points.map((point) => point.high), fill: "tonexty", fillcolor: `${style.color}2e` },
    { ...unhovered, y: centers(isWhole), mode: mode(x.length), showlegend: true },
    // Dotted where some runs have ended. Elsewhere the solid line covers it.
    {
      ...shared,
      x,
      y: centers(() => true),
      mode: "lines",
      line: { color: style.color, width: 1.5, dash: "dot" },
      text: points.map(describe),
      hovertemplate: "%{text}<extra></extra>",
    },
  ];
}

function drawCurves(shown) {
  const [x, y, statistic, split] = ["x", "y", "statistic", "split"].map((id) => byId(id).value);
  const smooth = Math.max(1, Math.round(byId("smooth").value) || 1);
  const keys = data.keys.map(([key]) => key).filter((key) => groupBy.has(key) && key !== split);
  const label = (run) => labelOf(run, keys) || (runs.length === 1 ? run.name : "all");
  // Colours follow all the runs, so that a filter does not change them.
  const labels = partition(runs, label).map(([text]) => text);
  const members = shown
    .map((run) => ({ run, series: seriesOf(column(run, x), column(run, y), smooth) }))
    .filter(({ series }) => series.x.length);
  const lacking = shown.length - members.length;
  byId("caption").textContent =
    (statistic === "runs"
      ? "One line for each run."
      : "Bands are 95% bootstrap intervals. A curve is dotted where some of its runs have no value.") +
    (lacking ? ` No numbers to draw for ${counted(lacking, "run")}.` : "");

  byId("panels").querySelectorAll(".js-plotly-plot").forEach((old) => Plotly.purge(old));
  const panels = partition(members, ({ run }) => labelOf(run, split ? [split] : []));
  const cards = panels.map(() => element("div", { className: "card" }, element("div", {})));
  byId("panels").replaceChildren(...cards);
  panels.forEach(([title, panelMembers], index) => {
    const groups = partition(panelMembers, ({ run }) => label(run));
    const traces = groups.flatMap(([text, group]) => {
      const place = labels.indexOf(text);
      const dash = ["solid", "dash", "dashdot"][Math.floor(place / data.colors.length) % 3];
      const style = { color: data.colors[place % data.colors.length], dash };
      return groupTraces(text, group, style, statistic);
    });
    const axis = (text) => ({
      title: { text: asText(text), standoff: 8 },
      gridcolor: "#eceff2",
      zeroline: false,
    });
    const layout = {
      title: { text: asText(title), font: { size: 15 } },
      height: 390 + 12 * Math.min(groups.length, 20),
      font: FONT,
      margin: { t: 40, r: 16, b: 50, l: 64 },
      xaxis: { ...axis(data.axes[x]), hoverformat: "," },
      yaxis: { ...axis(y), automargin: true, exponentformat: "e" },
      showlegend: true,
      legend: { orientation: "h", y: -0.2, yanchor: "top", tracegroupgap: 0 },
      hovermode: statistic === "runs" ? "closest" : "x unified",
    };
    Plotly.newPlot(cards[index].firstChild, traces, layout, CONFIG);
  });
}

function drawTime(shown) {
  const timed = shown.filter((run) => Object.keys(run.seconds).length);
  const rows = timed.map((_, row) => row);
  const share = (run, phase) =>
    (run.seconds[phase] ?? 0) / Object.values(run.seconds).reduce((sum, seconds) => sum + seconds, 0);
  const traces = PHASES.filter((phase) => timed.some((run) => phase in run.seconds)).map((phase) => ({
    type: "bar",
    orientation: "h",
    name: phase,
    y: rows,
    x: timed.map((run) => run.seconds[phase] ?? 0),
    customdata: timed.map((run) => share(run, phase)),
    marker: { color: phase === "other" ? "#c4cad1" : data.colors[PHASES.indexOf(phase)] },
    hovertemplate: `${phase}: %{x:.4~g} s (%{customdata:.0%})<extra></extra>`,
  }));
  const layout = {
    barmode: "stack",
    height: 110 + 20 * timed.length,
    font: FONT,
    margin: { t: 36, r: 16, b: 44 },
    legend: { orientation: "h", y: 1, yanchor: "bottom", traceorder: "normal" },
    xaxis: { title: { text: "Seconds" }, gridcolor: "#eceff2" },
    yaxis: {
      tickvals: rows,
      ticktext: timed.map((run) => `${asText(run.name)} `),
      range: [timed.length - 0.5, -0.5],
      automargin: true,
      zeroline: false,
    },
  };
  byId("time").querySelectorAll(".js-plotly-plot").forEach((old) => Plotly.purge(old));
  const chart = element("div", {}, timed.length ? "" : "No run shown has columns of time.");
  byId("time").replaceChildren(chart);
  if (timed.length) Plotly.newPlot(chart, traces, layout, CONFIG);
}

function drawTable(shown) {
  const y = byId("y").value;
  const keys = data.keys.map(([key]) => key).filter((key) => key !== "run" && key !== "folder");
  const row = (tag, cells, className = "") =>
    element("tr", { className }, ...cells.map((cell) => element(tag, {}, cell ?? "")));
  const body = shown.map((run) => {
    const column = run.columns.get(y);
    const last = short(column?.last) + (column?.breaksOff ? ", then nan or inf" : "");
    const cells = [run.name, run.status, last, ...keys.map((key) => run.settings.get(key))];
    const isSound = (run.status ?? "finished") === "finished" && !column?.breaksOff;
    return row("td", cells, isSound ? "" : "unfinished");
  });
  byId("runs").replaceChildren(row("th", ["run", "status", `last ${y}`, ...keys]), ...body);
}

function draw() {
  const isShown = (run) => [...hidden].every(([key, off]) => !off.has(run.settings.get(key) ?? null));
  const shown = runs.filter(isShown);
  byId("count").textContent = `${shown.length} of ${counted(runs.length, "run")}`;
  drawCurves(shown);
  drawTime(shown);
  drawTable(shown);
}

fillControls();
draw();
