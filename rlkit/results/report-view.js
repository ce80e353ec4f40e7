// The reader's choices. They live in the address, and the controls and the charts both follow it,
// so a reload, Back and a copied link all show the same view.

const runs = data.runs.map((run) => ({
  ...run,
  settings: new Map(run.settings),
  columns: new Map(run.columns),
}));
const layouts = new Map(data.layouts.map((layout) => [layout.splitBy.join(), layout]));
// For each menu, the values that it offers with their texts, and the value that it starts with.
const MENUS = {
  y: { options: data.columns.map((name) => [name, name]), initial: data.y },
  x: { options: data.axes, initial: data.x },
  statistic: {
    options: [
      ["mean", "mean"],
      ["iqm", "interquartile mean"],
      ["runs", "each run by itself"],
    ],
    initial: "mean",
  },
  split: {
    options: [...layouts.keys()].map((key) => [key, key || "(one panel)"]),
    initial: data.split,
  },
  order: {
    options: [
      ["label", "label"],
      ["highest", "highest final value"],
      ["lowest", "lowest final value"],
    ],
    initial: "label",
  },
};

const address = () => new URLSearchParams(location.hash.slice(1));
const filterName = (key, value) => ((value ?? null) === null ? key : `${key}=${value}`);

// What the address asks for. A choice that this report does not offer gets the initial one.
function currentView() {
  const given = address();
  const view = {};
  for (const [id, { options, initial }] of Object.entries(MENUS)) {
    view[id] = options.some(([value]) => value === given.get(id)) ? given.get(id) : initial;
  }
  view.smooth = Math.min(Math.max(1, Math.round(given.get("smooth")) || 1), byId("smooth").max);
  view.layout = layouts.get(view.split);
  view.isGroupedByHand = given.has("group");
  const groupBy = view.isGroupedByHand ? given.getAll("group") : view.layout.groupBy;
  view.group = data.keys.map(({ name }) => name).filter((name) => groupBy.includes(name));
  view.without = new Set(given.getAll("without")); // the runs that are filtered out
  view.hide = new Set(given.getAll("hide")); // the curves that are switched off
  // Each is x0,x1,y0,y1 and the panel's title.
  const zooms = given.getAll("zoom").map((zoom) => zoom.split(","));
  view.zoom = new Map(
    zooms
      .map((parts) => [parts.slice(4).join(), parts.slice(0, 4).map(Number)])
      .filter(([, range]) => range.length === 4 && range.every(Number.isFinite)),
  );
  return view;
}

function addressWith(changes) {
  const next = address();
  for (const [name, values] of Object.entries(changes)) {
    next.delete(name);
    for (const value of values) next.append(name, value);
  }
  return `#${next}`;
}

// The browser's own event comes later, and a second click may be quicker than that.
function goTo(hash) {
  const position = [scrollX, scrollY]; // an empty fragment would scroll to the top
  location.hash = hash;
  scrollTo(...position);
  dispatchEvent(new Event("hashchange"));
}

function toggled(values, value) {
  const others = [...values].filter((other) => other !== value);
  return others.length < [...values].length ? others : [...others, value];
}

function choose(id, value) {
  const view = currentView();
  const changes = { [id]: value === MENUS[id]?.initial ? [] : [value] };
  if (["x", "y", "split"].includes(id)) changes.zoom = [];
  // What had its own panel keeps its own curve, so that envs are not averaged unasked.
  if (id === "split" && view.isGroupedByHand)
    changes.group = [...new Set(["", ...view.group, ...view.layout.splitBy])];
  goTo(addressWith(changes));
}

const checkboxes = [];
function checkbox(title, text, isChecked, changes) {
  const onchange = () => goTo(addressWith(changes(currentView())));
  const input = element("input", { type: "checkbox", autocomplete: "off", onchange });
  checkboxes.push({ input, isChecked });
  return element("label", { title }, input, element("span", {}, ...text));
}

function makeControls() {
  for (const [id, { options }] of Object.entries(MENUS)) {
    byId(id).append(...options.map(([value, text]) => new Option(text, value)));
  }
  for (const id of [...Object.keys(MENUS), "smooth"])
    byId(id).onchange = () => choose(id, byId(id).value);
  const opened = currentView();
  for (const { name, values } of data.keys) {
    const regroup = (view) => {
      const keys = toggled(view.group, name);
      return { group: keys.length ? keys : [""] };
    };
    byId("group").append(checkbox(name, [name], (view) => view.group.includes(name), regroup));
    const emphasised = emphasiser(
      values.filter((value) => value !== null),
      true,
    );
    const boxes = values.map((value) =>
      checkbox(
        value ?? "",
        value === null ? ["(not set)"] : emphasised(value),
        (view) => !view.without.has(filterName(name, value)),
        (view) => ({ without: toggled(view.without, filterName(name, value)) }),
      ),
    );
    const isUsed = opened.group.includes(name) || opened.layout.splitBy.includes(name);
    const open =
      values.some((value) => opened.without.has(filterName(name, value))) ||
      (isUsed && innerWidth > 1000);
    byId("filters").append(
      element("details", { open }, element("summary", {}, name), element("div", {}, ...boxes)),
    );
  }
  byId("reset").onclick = () => goTo("");
}

function showChoices(view) {
  for (const id of [...Object.keys(MENUS), "smooth"]) byId(id).value = view[id];
  for (const { input, isChecked } of checkboxes) input.checked = isChecked(view);
}

const isShown = (run, view) =>
  data.keys.every(({ name }) => !view.without.has(filterName(name, run.settings.get(name))));

// The groups of all runs, in the order of `compare`. Unless the reader has picked the keys, they
// are the very groups of that command.
function groupsOf(view) {
  const usual = view.layout.groups.map(([panel, label, places]) => ({
    panel,
    label,
    runs: places.map((i) => runs[i]),
  }));
  if (!view.isGroupedByHand) return usual;
  const keys = data.keys.filter(
    ({ name }) => view.group.includes(name) && !view.layout.splitBy.includes(name),
  );
  const labelOf = ({ settings }) =>
    keys
      .filter(({ name }) => settings.has(name))
      .map(({ name, prefix }) => prefix + settings.get(name))
      .join(", ") ||
    keys.map(({ name }) => `no ${name}`).join(", ") ||
    "all";
  const groups = new Map();
  for (const { panel, runs: members } of usual) {
    for (const run of members) {
      const label = labelOf(run);
      const id = JSON.stringify([panel, label]);
      if (!groups.has(id)) groups.set(id, { panel, label, runs: [] });
      groups.get(id).runs.push(run);
    }
  }
  return [...groups.values()].sort(
    (a, b) => inNaturalOrder(a.panel, b.panel) || inNaturalOrder(a.label, b.label),
  );
}
