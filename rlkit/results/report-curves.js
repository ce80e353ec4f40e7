// The curve of each group, and the panels that show them.

// As style_of in styles.py.
function styleOf(index, nCurves) {
  const { colors, dashes, markers } = data.styles;
  return {
    index,
    color: colors[index % colors.length],
    dashes: dashes[Math.floor(index / colors.length) % dashes.length]
      .map((length) => `${2 * length}px`)
      .join(),
    marker: nCurves > colors.length ? markers[index % markers.length] : null,
  };
}

// As _over_seeds in curves.py: a run that has diverged or is unfinished keeps its last value.
function curveOf(group, view) {
  const members = group.runs
    .map((run) => {
      const hasDiverged = run.status === "failed" || Boolean(run.columns.get(view.y)?.breaksOff);
      const series = seriesOf(run, view.x, view.y, view.smooth);
      return { run, series, hasDiverged, isHeld: hasDiverged || run.isUnfinished };
    })
    .filter(({ series }) => series.x.length);
  const statistic = view.statistic === "iqm" ? "iqm" : "mean";
  const points = members.length ? pointsOf(members, statistic) : [];
  const lags = ({ run, series }) => run.isUnfinished && series.x.at(-1) < points.at(-1).x;
  const nSound = members.filter((member) => !member.hasDiverged && !lags(member)).length;
  const seeds = group.runs.map((run) => run.settings.get("seed")).filter(Boolean);
  const noun = new Set(seeds).size === seeds.length ? "seed" : "run";
  const isSound = nSound === group.runs.length;
  const count = (isSound ? "" : `${nSound} of `) + counted(group.runs.length, noun);
  const final = estimate(
    members.map(({ run }) => run.columns.get(view.y).last),
    statistic,
  );
  return { ...group, members, points, noun, isSound, count, final };
}

// The bootstrap is the slow part, and a filter leaves most curves as they were.
let knownCurves = { choices: "", byRuns: new Map() };
function cachedCurveOf(group, view) {
  const choices = JSON.stringify([view.x, view.y, view.smooth, view.statistic === "iqm"]);
  if (choices !== knownCurves.choices) knownCurves = { choices, byRuns: new Map() };
  const names = JSON.stringify(group.runs.map((run) => run.name));
  if (!knownCurves.byRuns.has(names)) knownCurves.byRuns.set(names, curveOf(group, view));
  return { ...knownCurves.byRuns.get(names), ...group };
}

function drawCurves(view) {
  const groups = groupsOf(view);
  // Styles follow all the runs, so that a filter does not change them.
  const labels = [...new Set(groups.map((group) => group.label))].sort(inNaturalOrder);
  const curves = groups
    .map((group) => ({ ...group, runs: group.runs.filter((run) => isShown(run, view)) }))
    .filter((group) => group.runs.length)
    .map((group) => ({
      ...cachedCurveOf(group, view),
      style: styleOf(labels.indexOf(group.label), labels.length),
    }));
  const panels = [...new Set(curves.map((curve) => curve.panel))].map((title) => {
    const [chart, own] = [
      element("div", { className: "chart" }),
      curves.filter((curve) => curve.panel === title),
    ];
    const card = element(
      "section",
      { className: own.length > data.styles.colors.length ? "card crowded" : "card" },
      element("h3", {}, title),
      chart,
      legendTable(chart, own, view),
    );
    return { title, chart, own, card };
  });
  const scrolled = [...document.querySelectorAll(".groups")].map((table) => table.scrollTop);
  byId("panels")
    .querySelectorAll(".js-plotly-plot")
    .forEach((old) => Plotly.purge(old));
  byId("panels").replaceChildren(...panels.map(({ card }) => card));
  document.querySelectorAll(".groups").forEach((table, i) => (table.scrollTop = scrolled[i] ?? 0));
  for (const { chart, title, own } of panels) drawChart(chart, title, own, view);
  return curves;
}
