"use strict";
// The page regroups runs as its reader asks, so it computes what series.py, curves.py and
// intervals.py compute for `rlkit plot`.

const RESAMPLES = 1000;
const MAX_POINTS = 300;
const ascending = (a, b) => a - b;
const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;

function seriesOf(xs, ys, smooth) {
  const byX = new Map();
  xs.forEach((x, row) => Number.isFinite(x + ys[row]) && byX.set(x, ys[row]));
  const x = [...byX.keys()].sort(ascending);
  const y = x.map((key) => byX.get(key));
  const before = Math.floor(smooth / 2);
  return { x, y: y.map((_, i) => mean(y.slice(Math.max(0, i - before), i - before + smooth))) };
}

function interpolated({ x, y }, grid) {
  let i = 0;
  return grid.map((at) => {
    if (at < x[0] || at > x.at(-1)) return NaN;
    while (x[i] < at) i++;
    if (x[i] === at) return y[i];
    return y[i - 1] + ((y[i] - y[i - 1]) * (at - x[i - 1])) / (x[i] - x[i - 1]);
  });
}

function commonGrid(series) {
  const all = [...new Set(series.flatMap((run) => run.x))].sort(ascending);
  const slack = 0.02 * (all.at(-1) - all[0]);
  const first = Math.max(...series.map((run) => run.x[0]).filter((x) => x <= all[0] + slack));
  const ends = series.map((run) => run.x.at(-1));
  const last = Math.min(...ends.filter((x) => x >= all.at(-1) - slack));
  const grid = all.filter((x) => first <= x && x <= last);
  const stride = series.length > 1 ? Math.ceil(grid.length / MAX_POINTS) : 1;
  return grid.filter((x, i) => i % stride === 0 || x === last);
}

// The distinct resamples, as sorted ranks, each with its share. Up to 5 runs, all that are possible.
const resamplesBySize = new Map();
function resamples(n) {
  if (!resamplesBySize.has(n)) {
    let state = 20240229;
    const draw = () => Math.floor(((state = (state * 48271) % 2147483647) / 2147483647) * n);
    const total = n <= 5 ? n ** n : RESAMPLES;
    const distinct = new Map();
    for (let index = 0; index < total; index++) {
      const rank = (_, place) => (n <= 5 ? Math.floor(index / n ** place) % n : draw());
      const ranks = Int32Array.from({ length: n }, rank).sort();
      const share = (distinct.get(ranks.join())?.share ?? 0) + 1 / total;
      distinct.set(ranks.join(), { ranks, share, value: NaN });
    }
    resamplesBySize.set(n, [...distinct.values()]);
  }
  return resamplesBySize.get(n);
}

function estimate(values, statistic) {
  const sorted = Float64Array.from(values.filter(Number.isFinite)).sort();
  const n = sorted.length;
  const cut = statistic === "iqm" ? Math.floor(n / 4) : 0;
  const center = mean(sorted.slice(cut, n - cut));
  if (n < 2) return { n, center, low: center, high: center };
  const all = resamples(n);
  for (const resample of all) {
    let sum = 0;
    for (let i = cut; i < n - cut; i++) sum += sorted[resample.ranks[i]];
    resample.value = sum / (n - 2 * cut);
  }
  all.sort((a, b) => a.value - b.value); // quick: the point before left them nearly in order
  const bound = (index, step) => {
    let share = 0;
    while ((share += all[index].share) <= 0.025) index += step;
    return all[index].value;
  };
  return { n, center, low: bound(0, 1), high: bound(all.length - 1, -1) };
}

function curveOf(series, statistic) {
  const grid = commonGrid(series);
  const values = series.map((run) => interpolated(run, grid));
  return grid.map((x, i) => ({ x, ...estimate(values.map((run) => run[i]), statistic) }));
}
