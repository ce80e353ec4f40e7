// A panel's chart, drawn by Plotly.

const FONT = { family: "system-ui, sans-serif", size: 13, color: "#1f2328" };
const CONFIG = {
  responsive: true,
  displaylogo: false,
  doubleClick: false, // the page undoes a zoom itself, through the address
  showTips: false,
  toImageButtonOptions: { format: "svg" },
};

// A few markers along a curve. Each curve's start at another place, so that they cover no others.
function markerTrace(x, y, { index, color, marker }) {
  const stride = Math.max(1, Math.floor(x.length / 6));
  const isMarked = (_, i) => i % stride === Math.floor(stride * ((index * 0.38) % 1));
  return {
    x: x.filter(isMarked),
    y: y.filter(isMarked),
    mode: "markers",
    marker: { color, symbol: marker ?? "circle", size: 7 },
    hoverinfo: "skip",
  };
}

function runTraces({ members, style }) {
  return members.flatMap(({ run, series }) => [
    {
      ...series,
      mode: "lines",
      line: { color: style.color, dash: style.dashes || "solid", width: 1.2 },
      text: wrapped(run.name, 60),
      hovertemplate: "%{text}<br>%{x:,}: %{y:.5~g}<extra></extra>",
    },
    ...(style.marker || series.x.length === 1 ? [markerTrace(series.x, series.y, style)] : []),
  ]);
}

function groupTraces({ label, runs, members, points, noun, style, final }, view) {
  const { color } = style;
  const [x, centers] = [points.map((point) => point.x), points.map((point) => point.center)];
  const isComplete = (i) => points[i].measured === members.length;
  const plain = { x, mode: "lines", hoverinfo: "skip", line: { width: 0 } };
  const describe = ({ n, measured, center, low, high }) =>
    `<span style="color:${color}">${wrapped(label, 60)}</span>: <b>${short(center)}</b>${n > 1 ? ` [${short(low)}, ${short(high)}]` : ""}` +
    `, ${measured < runs.length ? `${measured} of ` : ""}${counted(runs.length, noun)}`;
  const traces = [
    { ...plain, y: points.map((point) => point.low) },
    {
      ...plain,
      y: points.map((point) => point.high),
      fill: "tonexty",
      fillcolor: color + (style.marker ? "14" : "2e"),
    },
    {
      ...plain,
      y: centers.map((center, i) => (isComplete(i) ? center : null)),
      line: { color, dash: style.dashes || "solid", width: style.marker ? 1.6 : 2 },
    },
    {
      ...plain,
      y: centers.map((center, i) =>
        [i - 1, i, i + 1].some((j) => points[j] && !isComplete(j)) ? center : null,
      ),
      line: { color, dash: "dot", width: 1.6 },
    },
    {
      x,
      y: centers,
      mode: "lines",
      line: { color, width: 0 },
      text: points.map(describe),
      hovertemplate: "%{text}<extra></extra>",
      hoverlabel: { bgcolor: "#fff", bordercolor: color, font: { color: FONT.color } },
    },
  ];
  if (style.marker || points.filter((_, i) => isComplete(i)).length === 1)
    traces.push(markerTrace(x, centers, style));
  // Where some runs finished earlier, the curve does not end at the table's final value.
  if (points.at(-1).n < members.length) {
    const lasts = members.map(({ series }) => series.y.at(-1));
    const y = view.smooth > 1 ? estimate(lasts, view.statistic).center : final.center;
    traces.push({
      x: [x.at(-1)],
      y: [y],
      mode: "markers",
      marker: { color, symbol: "circle-open", size: 8 },
      hoverinfo: "skip",
    });
  }
  return traces;
}

// As y_limits in curves.py: a curve that explodes may not flatten the sound ones.
function yLimits(curves, view) {
  const valuesOf = ({ members, points }) =>
    view.statistic === "runs"
      ? members.flatMap(({ series }) => series.y)
      : points.flatMap(({ low, high }) => [low, high]);
  const extent = (some) =>
    some
      .flatMap(valuesOf)
      .filter(Number.isFinite)
      .reduce(([a, b], y) => [Math.min(a, y), Math.max(b, y)], [Infinity, -Infinity]);
  const [[low, high], [lowest, highest]] = [
    extent(curves.filter((curve) => curve.isSound)),
    extent(curves),
  ];
  const [room, margin] = [2 * (high - low), 0.1 * (high - low)];
  const [bottom, top] = [
    lowest >= low - room ? lowest : low,
    highest <= high + room ? highest : high,
  ];
  if (!(room > 0) || (bottom === lowest && top === highest)) return undefined;
  return [bottom - margin, top + margin];
}

let dragMode = "zoom"; // kept when the charts are drawn again
function drawChart(chart, title, curves, view) {
  const drawn = curves.filter((curve) => curve.members.length && !view.hide.has(curve.label));
  const traces = drawn.flatMap((curve) =>
    (view.statistic === "runs" ? runTraces(curve) : groupTraces(curve, view)).map((trace, i) => ({
      ...trace,
      name: wrapped(`${curve.label} (${curve.count})`, 60),
      uid: `curve${curve.style.index}-${i}`,
    })),
  );
  const zoom = view.zoom.get(title);
  const axis = (text, range) => ({
    title: { text: wrapped(text, 45), standoff: 8 },
    gridcolor: "#eceff2",
    zeroline: false,
    range,
  });
  const isCrowded =
    drawn.length > data.styles.colors.length || drawn.some(({ label }) => label.length > 40);
  const layout = {
    height: chart.clientHeight,
    font: FONT,
    margin: { t: 28, r: 16, b: 50, l: 64 },
    xaxis: {
      ...axis(new Map(data.axes).get(view.x) ?? view.x, zoom?.slice(0, 2)),
      hoverformat: ",",
    },
    yaxis: {
      ...axis(view.y, zoom?.slice(2) ?? yLimits(drawn, view)),
      automargin: true,
      exponentformat: "e",
    },
    showlegend: false,
    legend: { traceorder: "normal" }, // the order of the hover box too
    dragmode: dragMode,
    hovermode: view.statistic === "runs" || isCrowded ? "closest" : "x unified",
  };
  const zoomTo = (range) => {
    const zooms = currentView().zoom;
    if (range)
      zooms.set(
        title,
        range.map((value) => Number(value.toPrecision(8))),
      );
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
  const isFirstLine = (trace) =>
    trace === traces.find((other) => other.name === trace.name && other.line?.width);
  const figure = {
    data: traces.map((trace) => ({ ...trace, showlegend: isFirstLine(trace) })),
    layout: {
      ...layout,
      title: { text: asText(title) },
      showlegend: true,
      margin: { ...layout.margin, t: 44 },
    },
  };
  const nLines = traces
    .filter(isFirstLine)
    .reduce((sum, { name }) => sum + name.split("<br>").length, 0);
  const size = {
    width: chart.clientWidth + 400,
    height: Math.max(layout.height, 100 + 22 * nLines),
  };
  Plotly.downloadImage(figure, { format: "svg", filename: "curves", ...size });
}
