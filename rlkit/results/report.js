// The page as a whole: what is left out, the curves, the runs' time and the table of runs.

const PHASES = ["policy", "env", "process", "optimise", "evaluate", "other"];

function reasonForNoCurve(run, view) {
  if (!run.hasRows) return "no rows yet";
  const missing = [view.y, view.x].find((name) => !run.columns.has(name));
  if (missing === undefined) return `no row has numbers for both '${view.x}' and '${view.y}'`;
  return `no numbers for '${missing}'; its columns are ${run.columnNames}`;
}

function showNotices(shown, curves, view) {
  const drawn = new Set(curves.flatMap(({ members }) => members.map(({ run }) => run)));
  const byReason = new Map();
  for (const run of shown.filter((run) => !drawn.has(run))) {
    const reason = reasonForNoCurve(run, view);
    byReason.set(reason, [...(byReason.get(reason) ?? []), run.name]);
  }
  const leftOut = [...byReason].map(
    ([reason, names]) =>
      `${names.slice(0, 5).join(", ")}${names.length > 5 ? ` and ${names.length - 5} more` : ""}: ${reason}`,
  );
  byId("problems").replaceChildren(
    ...[...data.problems, ...leftOut].map((text) => element("li", {}, `Left out ${text}`)),
  );
  byId("count").textContent = `${shown.length} of ${counted(runs.length, "run")}`;
  const overSeeds =
    "Bands and brackets are 95% bootstrap intervals. A curve is dotted where some of its runs have ended; " +
    "those that diverged or are unfinished keep their last value.";
  byId("caption").textContent = !shown.length
    ? "The filters leave no run."
    : (view.statistic === "runs"
        ? "One line for each run. The final values are means."
        : overSeeds) +
      (shown.some((run) => run.isShortened)
        ? " Long runs are drawn from the means of stretches of rows."
        : "");
}

function drawTime(shown) {
  const totalOf = (run) => Object.values(run.seconds).reduce((sum, seconds) => sum + seconds, 0);
  const timed = shown.filter(totalOf);
  const longest = Math.max(...timed.map(totalOf));
  const phases = PHASES.filter((phase) => timed.some((run) => phase in run.seconds));
  const block = (phase, properties) => {
    const made = element("i", properties);
    made.style.background =
      phase === "other" ? "#c4cad1" : data.styles.colors[PHASES.indexOf(phase)];
    return made;
  };
  const segment = (run, phase) => {
    const seconds = run.seconds[phase];
    const made = block(phase, {
      title: `${phase}: ${short(seconds)} s (${Math.round((100 * seconds) / totalOf(run))}%)`,
    });
    made.style.width = `${(100 * seconds) / longest}%`;
    return made;
  };
  const emphasised = emphasiser(
    timed.map((run) => run.name),
    true,
  );
  const rows = timed.flatMap((run) => [
    element("span", { title: run.name }, ...emphasised(run.name)),
    element(
      "span",
      { className: "bar" },
      ...phases.filter((phase) => phase in run.seconds).map((phase) => segment(run, phase)),
    ),
    element("span", { className: "final" }, `${Number(totalOf(run).toPrecision(4))} s`),
  ]);
  const key = phases.map((phase) => element("span", {}, block(phase, {}), phase));
  byId("phases").replaceChildren(...(timed.length ? key : ["No run shown has columns of time."]));
  byId("time").replaceChildren(...rows);
}

function drawTable(shown, view) {
  const keys = data.keys.filter(({ name }) => name !== "run" && name !== "folder");
  const row = (tag, cells, className = "") =>
    element(
      "tr",
      { className },
      ...cells.map((nodes) => element(tag, {}, element("div", {}, ...nodes))),
    );
  const emphasisedName = emphasiser(shown.map((run) => run.name));
  const emphasisedValues = keys.map(({ values }) =>
    emphasiser(values.filter((value) => value !== null)),
  );
  const body = shown.map((run) => {
    const column = run.columns.get(view.y);
    const last = short(column?.last) + (column?.breaksOff ? ", then nan or inf" : "");
    const settings = keys.map(({ name }, i) => emphasisedValues[i](run.settings.get(name) ?? ""));
    const cells = [emphasisedName(run.name), [run.status ?? ""], [last], ...settings];
    return row("td", cells, run.isUnfinished || column?.breaksOff ? "unfinished" : "");
  });
  const header = ["run", "status", `last ${view.y}`, ...keys.map(({ name }) => name)];
  byId("runs").replaceChildren(
    row(
      "th",
      header.map((text) => [text]),
    ),
    ...body,
  );
}

let drawnAddress = null;
function draw() {
  const view = currentView();
  showChoices(view);
  if (drawnAddress === location.hash) return;
  drawnAddress = location.hash;
  const shown = groupsOf(view)
    .flatMap((group) => group.runs)
    .filter((run) => isShown(run, view));
  showNotices(shown, drawCurves(view), view);
  drawTime(shown);
  drawTable(shown, view);
}

makeControls();
draw();
addEventListener("hashchange", draw);
addEventListener("pageshow", draw); // after Back, a browser may have restored old values in the controls
