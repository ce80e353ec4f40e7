// A panel's chart, drawn by Plotly.

const FONT = { family: "system-ui, sans-serif", size: 13, color: "#1f2328" };
const CONFIG = {
  responsive: true,
  displaylogo: false,
  doubleClick: false, // the page undoes a zoom itself, through the address
  showTips: false,
};

const dashPattern = (dashes) => dashes.map((length) => `${2 * length}px`).join();

function numbersOf(part) {
  const [size, base64] = data.parts[part];
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  return [...new (size === 8 ? Float64Array : Float32Array)(bytes.buffer)];
}

// The values of a line, with each point moved to the mean of the `width` points around it.
function heightsOf(part, width) {
  return numbersOf(part).map((value, i, all) => {
    const from = i - Math.floor(width / 2);
    const near = all.slice(Math.max(0, from), from + width).filter(Number.isFinite);
    return isNaN(value) ? NaN : near.reduce((sum, other) => sum + other) / near.length;
  });
}

function lineTrace(x, y, { color, dashes, marker }, width) {
  return {
    x,
    y,
    mode: marker || x.length === 1 ? "lines+markers" : "lines",
    line: { color, dash: dashPattern(dashes) || "solid", width },
    marker: { color, symbol: marker ?? "circle", size: 7, maxdisplayed: 6 },
    hovertemplate: "%{text}<extra></extra>",
    hoverlabel: { bgcolor: "#fff", bordercolor: color, font: { color: FONT.color } },
  };
}

function runTraces({ curve, style }, view) {
  return data.parts[curve.at(-1)].map(([place, xPart, yPart]) => {
    const [x, y] = [numbersOf(xPart), heightsOf(yPart, view.smooth)];
    const name = wrapped(runs[place].name, 60);
    const text = x.map((at, i) => `${name}<br>${at.toLocaleString("en")}: <b>${short(y[i])}</b>`);
    return { ...lineTrace(x, y, style, 1.2), text };
  });
}

// A group's band and its line, which is dotted where some of its runs have no rows.
function groupTraces({ curve, label, count, style }, view) {
  const x = numbersOf(curve[0]);
  const [y, low, high] = curve.slice(1, 4).map((part) => heightsOf(part, view.smooth));
  const name = `<span style="color:${style.color}">${wrapped(label, 60)}</span>`;
  const band = (i) => (isNaN(low[i]) ? "" : ` [${short(low[i])}, ${short(high[i])}]`);
  const text = x.map((_, i) => `${name}: <b>${short(y[i])}</b>${band(i)}, ${asText(count)}`);
  const edge = { x, y: low, mode: "lines", hoverinfo: "skip", line: { width: 0 } };
  const fillcolor = style.color + (style.marker ? "14" : "2e");
  const traces = low.every(isNaN) ? [] : [edge, { ...edge, y: high, fill: "tonexty", fillcolor }];
  const whole = { ...lineTrace(x, y, style, 2), text };
  const isSolid = (_, i) => x[i] >= curve[4][0] && x[i] <= curve[4][1];
  if (x.every(isSolid)) return [...traces, whole];
  const solid = { ...edge, x: x.filter(isSolid), y: y.filter(isSolid), line: whole.line };
  return [...traces, solid, { ...whole, line: { ...whole.line, dash: "dot", width: 1.6 } }];
}

// Whether a stretch of some line crosses the box of a zoom.
const isInSight = (traces, [left, right, bottom, top]) =>
  traces.some(({ x, y }) =>
    x.some((_, i) => {
      const j = Math.max(0, i - 1);
      const isAcross = x[j] <= right && x[i] >= left;
      return isAcross && Math.min(y[i], y[j]) <= top && Math.max(y[i], y[j]) >= bottom;
    }),
  );

let dragMode = "zoom"; // kept when the charts are drawn again
function drawChart({ chart, notice, title, groups, labels, limits }, view) {
  const drawn = groups.filter((group) => group.curve && !view.hide.has(group.label));
  const tracesOf = view.statistic === "runs" ? runTraces : groupTraces;
  const traces = drawn.flatMap((group) =>
    tracesOf(group, view).map((trace, i, all) => ({
      ...trace,
      name: wrapped(`${group.label} (${group.count})`, 60),
      uid: `curve${group.style.index}-${i}`,
      showlegend: i === all.length - 1,
    })),
  );
  let zoom = view.zoom.get(title);
  if (!traces.length) notice.textContent = "The curves are hidden, or lack this axis.";
  else if (zoom && !isInSight(traces, zoom)) {
    notice.textContent = "Nothing lies within the zoom, so the whole chart is shown.";
    zoom = undefined;
  }
  // Unsound groups that the reader has singled out get their own range.
  const isCut =
    limits &&
    (drawn.some(({ standing }) => standing < 2) || drawn.length === groups.length) &&
    traces.some(({ y }) => y.some((value) => value < limits[0] || value > limits[1]));
  const range = zoom?.slice(2) ?? (isCut ? limits : undefined);
  if (isCut && !zoom)
    notice.append(" The y axis fits what is sound, and cuts off values far beyond.");
  // Plotly draws false spikes next to a point that is very far out of sight.
  const [floor, ceiling] = range?.map((end, i) => end + 1e6 * (end - range[1 - i])) ?? [];
  if (range)
    for (const trace of traces) trace.y = trace.y.map((y) => Math.min(Math.max(y, floor), ceiling));
  const axis = (text, range) => ({
    title: { text: wrapped(text, 45), standoff: 8 },
    gridcolor: "#eceff2",
    zeroline: false,
    range,
  });
  const isCrowded = drawn.some(({ style, label }) => style.marker || label.length > 40);
  const layout = {
    height: chart.clientHeight,
    font: FONT,
    margin: { t: 28, r: 16, b: 50, l: 64 },
    xaxis: { ...axis(labels[0], zoom?.slice(0, 2)), hoverformat: "," },
    yaxis: { ...axis(labels[1], range), automargin: true, exponentformat: "e" },
    showlegend: false,
    legend: { traceorder: "normal" }, // the order of the hover box too
    dragmode: dragMode,
    hoverdistance: 100,
    hovermode: view.statistic === "runs" || isCrowded ? "closest" : "x unified",
  };
  const zoomTo = (range) => {
    const zooms = currentView().zoom;
    if (range) zooms.set(title, range);
    else zooms.delete(title);
    return addressWith({ zoom: [...zooms].map(([panel, limits]) => [...limits, panel].join()) });
  };
  const zoomOut = () => setTimeout(() => goTo(zoomTo(null))); // once Plotly has finished with the click
  const buttons = [
    {
      name: "Download as SVG",
      icon: Plotly.Icons.camera,
      click: () => download(traces, layout, title, chart),
    },
    "zoom2d",
    "pan2d",
    { name: "Zoom out", icon: Plotly.Icons.home, click: zoomOut },
  ];
  Plotly.newPlot(chart, traces, layout, { ...CONFIG, modeBarButtons: [buttons] });
  chart.on("plotly_doubleclick", zoomOut);
  chart.on("plotly_relayout", (change) => {
    dragMode = change.dragmode ?? dragMode;
    if (!Object.keys(change).some((name) => name.includes(".range"))) return;
    setTimeout(() => goTo(zoomTo([...chart.layout.xaxis.range, ...chart.layout.yaxis.range])));
  });
}

// A saved chart leaves the page, so it needs a title and a legend of its own.
function download(traces, layout, title, chart) {
  const titled = { title: { text: asText(title) }, margin: { ...layout.margin, t: 44 } };
  const figure = { data: traces, layout: { ...layout, ...titled, showlegend: true } };
  const nLines = traces
    .filter((trace) => trace.showlegend)
    .reduce((sum, { name }) => sum + name.split("<br>").length, 0);
  const size = {
    width: chart.clientWidth + 400,
    height: Math.max(layout.height, 100 + 22 * nLines),
  };
  Plotly.downloadImage(figure, { format: "svg", filename: "curves", ...size });
}
