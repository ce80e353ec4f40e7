// The page regroups runs as its reader asks, so it computes what series.py, alignment.py and
// intervals.py compute for `rlkit plot`.

const MAX_EXHAUSTIVE = 5; // up to so many runs, the bootstrap takes every possible resample
const ascending = (a, b) => a - b;
const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;

function numbersOf(column) {
  const bytes = Uint8Array.from(atob(column?.values ?? ""), (c) => c.charCodeAt(0));
  return new (column?.size === 8 ? Float64Array : Float32Array)(bytes.buffer);
}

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

// The draws of NumPy's default_rng(seed).integers(n), so that the intervals are those of `compare`:
// PCG64 gives 32 bits at a time, and Lemire's method maps them to the range.
function numpyIntegers(n) {
  let state = BigInt(data.bootstrap.state);
  const increment = BigInt(data.bootstrap.inc);
  const halves = [];
  const next32 = () => {
    if (!halves.length) {
      state = BigInt.asUintN(128, state * 0x2360ed051fc65da44385df649fccf645n + increment);
      const [folded, turn] = [BigInt.asUintN(64, state ^ (state >> 64n)), state >> 122n];
      const bits = BigInt.asUintN(64, (folded >> turn) | (folded << (64n - turn)));
      halves.push(Number(bits >> 32n), Number(bits & 0xffffffffn));
    }
    return halves.pop();
  };
  return () => {
    let scaled = next32() * n;
    while (scaled % 2 ** 32 < 2 ** 32 % n) scaled = next32() * n;
    return Math.floor(scaled / 2 ** 32);
  };
}

// The distinct resamples of n runs, as sorted ranks, each with how often it was drawn.
const resamplesBySize = new Map();
function resamples(n) {
  if (!resamplesBySize.has(n)) {
    const [isExhaustive, draw] = [n <= MAX_EXHAUSTIVE, numpyIntegers(n)];
    const total = isExhaustive ? n ** n : data.bootstrap.resamples;
    const distinct = new Map();
    for (let index = 0; index < total; index++) {
      const rank = (_, place) => (isExhaustive ? Math.floor(index / n ** place) % n : draw());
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
