// The reader may filter, regroup and smooth the runs in any way, so the page itself aligns them and
// takes their statistic. Python gives it the bootstrap's draws.

const MAX_EXHAUSTIVE = data.bootstrap.maxExhaustive;
const ascending = (a, b) => a - b;
const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;

function decoded(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return bytes.buffer;
}

const DRAWS = new Uint32Array(decoded(data.bootstrap.draws));
const numbersOf = (column) =>
  new (column?.size === 8 ? Float64Array : Float32Array)(decoded(column?.values ?? ""));

function seriesOf(run, xName, yName, smooth) {
  const [xs, ys] = [xName, yName].map((name) => numbersOf(run.columns.get(name)));
  const byX = new Map();
  xs.forEach((x, row) => Number.isFinite(x + ys[row]) && byX.set(x, ys[row]));
  const x = [...byX.keys()].sort(ascending);
  const y = x.map((key) => byX.get(key));
  if (run.isShortened && y.length) y[y.length - 1] = run.columns.get(yName).last;
  const before = Math.floor(smooth / 2);
  return { x, y: y.map((_, i) => mean(y.slice(Math.max(0, i - before), i - before + smooth))) };
}

function interpolated({ x, y }, grid, isHeld) {
  let i = 0;
  return grid.map((at, point) => {
    if (at > x.at(-1)) return isHeld ? y.at(-1) : NaN;
    if (point === grid.length - 1) return y.at(-1);
    if (at < x[0]) return NaN;
    while (x[i] < at) i++;
    if (x[i] === at) return y[i];
    return y[i - 1] + ((y[i] - y[i - 1]) * (at - x[i - 1])) / (x[i] - x[i - 1]);
  });
}

function commonGrid(series) {
  const all = [...new Set(series.flatMap((run) => run.x))].sort(ascending);
  const slack = data.slack * (all.at(-1) - all[0]);
  const first = Math.max(...series.map((run) => run.x[0]).filter((x) => x <= all[0] + slack));
  const ends = series.map((run) => run.x.at(-1));
  const last = Math.min(...ends.filter((x) => x >= all.at(-1) - slack));
  const grid = all.filter((x) => first <= x && x <= last);
  // With many runs each point takes thousands of resamples, so there are fewer points.
  const maxPoints = series.length > MAX_EXHAUSTIVE ? 100 : 1000;
  const stride = series.length > 1 ? Math.ceil(grid.length / maxPoints) : 1;
  const firstEnd = Math.min(...ends);
  return grid.filter((x, i) => i % stride === 0 || x === last || x === firstEnd);
}

// The distinct resamples of n runs, as sorted ranks, each with how often it was drawn.
const resamplesBySize = new Map();
function resamples(n) {
  if (!resamplesBySize.has(n)) {
    const isExhaustive = n <= MAX_EXHAUSTIVE;
    const total = isExhaustive ? n ** n : data.bootstrap.resamples;
    const distinct = new Map();
    for (let index = 0; index < total; index++) {
      const rank = (_, place) =>
        isExhaustive
          ? Math.floor(index / n ** place) % n
          : Math.floor((DRAWS[(index * n + place) % DRAWS.length] * n) / 2 ** 32);
      const ranks = Int32Array.from({ length: n }, rank).sort();
      const count = (distinct.get(ranks.join())?.count ?? 0) + 1;
      distinct.set(ranks.join(), { ranks, count, value: NaN });
    }
    resamplesBySize.set(n, { all: [...distinct.values()], tail: Math.floor(0.025 * total) });
  }
  return resamplesBySize.get(n);
}

function estimate(values, statistic) {
  const sorted = Float64Array.from(values.filter(Number.isFinite)).sort();
  const n = sorted.length;
  const cut = statistic === "iqm" ? Math.floor(n / 4) : 0;
  const center = mean(sorted.slice(cut, n - cut));
  if (n < 2) return { n, center, low: center, high: center };
  const { all, tail } = resamples(n);
  let squares = 0;
  for (const resample of all) {
    let sum = 0;
    for (let i = cut; i < n - cut; i++) sum += sorted[resample.ranks[i]];
    resample.value = sum / (n - 2 * cut);
    squares += (resample.value - center) ** 2;
  }
  // Sorting is the slow part, and the resamples beyond one standard deviation usually suffice.
  const spread = Math.sqrt(squares / all.length);
  const bound = (sign) => {
    const far = all.filter(({ value }) => sign * (value - center) > spread);
    let count = 0;
    const outsideIn = (far.length > tail ? far : all).sort((a, b) => sign * (b.value - a.value));
    return outsideIn.find((resample) => (count += resample.count) > tail).value;
  };
  return { n, center, low: bound(-1), high: bound(1) };
}

// Each point's `measured` counts the runs that have a value of their own there.
function pointsOf(members, statistic) {
  const grid = commonGrid(members.map(({ series }) => series));
  const values = members.map(({ series, isHeld }) => interpolated(series, grid, isHeld));
  return grid.map((x, i) => ({
    x,
    measured: members.filter(({ series }, run) => x <= series.x.at(-1) && !isNaN(values[run][i]))
      .length,
    ...estimate(
      values.map((run) => run[i]),
      statistic,
    ),
  }));
}
