// The reader's choices. They live in the address, and the controls and the charts both follow it,
// so a reload, Back and a copied link all show the same view.

const runs = data.runs.map((run) => ({ ...run, settings: new Map(run.settings) }));
const filters = data.keys.filter((key) => key.isFilter);
// For each menu, what it chooses, and the values that it offers with their texts.
const MENUS = {
  y: { noun: "column", options: data.columns.map(({ name }) => [name, name]) },
  x: { noun: "axis", options: data.axes, initial: data.x },
  statistic: { noun: "statistic", options: [...data.statistics, ["runs", "each run by itself"]] },
  order: {
    noun: "order",
    options: Object.entries({
      highest: "highest is best",
      lowest: "lowest is best",
      label: "by label",
    }),
  },
};
for (const menu of Object.values(MENUS)) menu.initial ??= menu.options[0][0];

const address = () => new URLSearchParams(location.hash.slice(1));
const filterName = (key, value) => ((value ?? null) === null ? key : `${key}=${value}`);

// What the address asks for. A choice that this report does not offer gets the initial one.
function currentView() {
  const given = address();
  const view = { notices: [] };
  for (const [id, { noun, options, initial }] of Object.entries(MENUS)) {
    view[id] = options.some(([value]) => value === given.get(id)) ? given.get(id) : initial;
    if (given.has(id) && view[id] !== given.get(id))
      view.notices.push(`this report has no ${noun} '${given.get(id)}', so it shows '${initial}'`);
  }
  view.smooth = Math.min(Math.max(1, Math.round(given.get("smooth")) || 1), byId("smooth").max);
  view.without = new Set(given.getAll("without")); // the runs that are filtered out
  const offered = filters.flatMap(({ name, values }) => values.map((v) => filterName(name, v)));
  for (const name of [...view.without].filter((name) => !offered.includes(name)))
    view.notices.push(`this report cannot filter out '${name}'`);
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
  const changes = { [id]: value === MENUS[id]?.initial ? [] : [value] };
  if (["x", "y"].includes(id)) changes.zoom = [];
  goTo(addressWith(changes));
}

const checkboxes = new Map();
function checkbox(name, title, text) {
  const onchange = () => goTo(addressWith({ without: toggled(currentView().without, name) }));
  checkboxes.set(name, element("input", { type: "checkbox", autocomplete: "off", onchange }));
  return element("label", { title }, checkboxes.get(name), element("span", {}, ...text));
}

function makeControls() {
  for (const [id, { options }] of Object.entries(MENUS)) {
    byId(id).append(...options.map(([value, text]) => new Option(text, value)));
  }
  for (const id of [...Object.keys(MENUS), "smooth"])
    byId(id).onchange = () => choose(id, byId(id).value);
  const opened = currentView();
  for (const { name, values } of filters) {
    const emphasised = emphasiser(values.filter(Boolean));
    const boxes = values.map((value) =>
      checkbox(
        filterName(name, value),
        value ?? "",
        value === null ? ["(not set)"] : emphasised(value),
      ),
    );
    const open =
      values.some((value) => opened.without.has(filterName(name, value))) ||
      (name !== "folder" && values.length <= 12 && innerWidth > 1000);
    byId("filters").append(
      element("details", { open }, element("summary", {}, name), element("div", {}, ...boxes)),
    );
  }
  byId("reset").onclick = () => goTo("");
}

function showChoices(view) {
  for (const id of [...Object.keys(MENUS), "smooth"]) byId(id).value = view[id];
  for (const [name, input] of checkboxes) input.checked = !view.without.has(name);
}

const isShown = (run, view) =>
  filters.every(({ name }) => !view.without.has(filterName(name, run.settings.get(name))));
