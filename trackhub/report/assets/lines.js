// From curves to what is drawn: smoothing, groups' means, the vertical range, and plotly's traces.

const MARKED_POINTS = 40;
const LARGEST = 1e300; // Plotly's axes overflow beyond this.
const MOST_MARKS = 20; // Across a plot. More would merge into a bar.
const GROUP_POINTS = 1000;
const BLOW_UP = 20; // A loss has blown up at this many times both its first value and another's highest.
const DWARFS = 1000;
const FLAT = 1e-7; // Values have eight digits, so a smaller share of their size is no difference.

// Values that dwarf a curve's usual ones are left out of averages, or a blow-up would seem to begin long before it did.
function outlierTest(values) {
  const sizes = values.map(Math.abs).filter((size) => size > 0 && size < Infinity);
  const usual = Math.max(sizes[0], sizes.toSorted()[sizes.length >> 2]);
  return (value) => Math.abs(value) > DWARFS * usual;
}

// An exponential average over both sides of each point, so that it does not lag. Its reach is a share of the
// curve's length, so that one setting suits a loss at every step and a score at every epoch.
function smooth({ steps, stretches, means, counts, span }, amount) {
  const reach = span * 0.05 * amount ** 2 || 1;
  const [low, high] = extent(means);
  const isTooLarge = outlierTest(means);
  const [sums, weights] = [new Float64Array(steps.length), new Float64Array(steps.length)];
  for (const direction of [1, -1]) {
    let [sum, weight] = [0, 0];
    for (let index = direction > 0 ? 0 : steps.length - 1; index in steps; index += direction) {
      const gap = direction * (steps[index] - steps[index - direction]);
      const carriesOver = span > 0 && stretches[index] === stretches[index - direction];
      const decay = carriesOver ? Math.exp(-gap / reach) : 0;
      const count = Number.isFinite(means[index]) && !isTooLarge(means[index]) ? counts[index] : 0;
      const own = count && count * means[index];
      [sum, weight] = [sum * decay + own, weight * decay + count];
      sums[index] += sum - own / 2; // Both passes meet the point itself.
      weights[index] += weight - count / 2;
    }
  }
  // Without the clamp, rounding would bend a constant.
  return sums.map((sum, index) => (isTooLarge(means[index]) ? means[index] : clamp(sum / weights[index], low, high)));
}

// Some points of a curve by their places, rising. Several at one place count as their mean.
function pathOf({ x, values, means, counts, smoothed, kept, logged }, indices) {
  const places = [...Map.groupBy(indices, (index) => x[index])].sort(([one], [other]) => one - other);
  const finite = (row, index) => (Number.isFinite(values[index]) && counts[index] ? row[index] : NaN);
  function meanOf(row, same) {
    const total = same.reduce((sum, index) => sum + counts[index], 0);
    return same.reduce((sum, index) => sum + (counts[index] / total) * finite(row, index), 0);
  }
  const along = (row) => places.map(([, same]) => meanOf(row, same));
  // Where points share their places, thinning has left only some of each place's, and those are its extremes.
  const isPartial = kept < logged && places.length < indices.length;
  const exact = isPartial ? [] : along(values);
  return { xs: places.map(([at]) => at), exact, usual: along(means), smoothed: smoothed && along(smoothed) };
}

// The runs' values at a place. Where one has no point there, or the page has not got it, the result is an estimate.
function spreadAt(paths, at) {
  const present = paths.filter(({ xs }) => xs[0] <= at && at <= xs.at(-1));
  const pointOf = ({ xs, exact }) => (xs[indexAtOrBefore(xs, at)] === at ? exact[indexAtOrBefore(xs, at)] : undefined);
  const spread = spreadOf(present.map((path) => pointOf(path) ?? interpolate(path.xs, path.usual, at)));
  const smoothed = paths[0].smoothed && spreadOf(present.map(({ xs, smoothed }) => interpolate(xs, smoothed, at))).mean;
  return { ...spread, smoothed, isEstimate: present.some((path) => pointOf(path) === undefined) };
}

// Up to about `limit` places, with the ends and each run's extremes. Those that all runs have are preferred.
function placesOf(paths, limit) {
  const rising = (places) => [...new Set(places)].sort((one, other) => one - other);
  const all = rising(paths.flatMap(({ xs }) => xs));
  if (all.length <= limit) return all;
  const isShared = (at) => paths.every(({ xs }) => at < xs[0] || at > xs.at(-1) || xs[indexAtOrBefore(xs, at)] === at);
  const shared = all.filter(isShared);
  const places = shared.length >= limit / 10 ? shared : all;
  const stride = Math.ceil(places.length / limit);
  const extremes = paths.flatMap(({ xs, exact }) => extent(exact).flatMap((value) => xs[exact.indexOf(value)] ?? []));
  return rising([...places.filter((_, index) => index % stride === 0), ...extremes, all[0], all.at(-1)]);
}

// One line for several runs' curves of a key: their mean and deviation wherever each has begun and not yet ended.
// Their first stretches are averaged, then their second, and so on.
function groupLine(members) {
  const all = members.flatMap((one) => [...stretchesOf(one)].map(([number, indices]) => [number, pathOf(one, indices)]));
  const byStretch = Map.groupBy(all, ([number]) => number);
  const [x, stretches, spreads] = [[], [], []];
  for (const [number, numbered] of byStretch) {
    const paths = numbered.map(([, path]) => path);
    for (const at of placesOf(paths, GROUP_POINTS / byStretch.size)) {
      x.push(at);
      stretches.push(number);
      spreads.push(spreadAt(paths, at));
    }
  }
  const { key, bundle, color, dash } = members[0];
  const hasDiverged = members.some((member) => member.hasDiverged);
  const [values, smoothed] = [spreads.map(({ mean }) => mean), members[0].smoothed && spreads.map((one) => one.smoothed)];
  return { key, bundle, color, dash, hasDiverged, x, stretches, spreads, values, smoothed };
}

// Splits some points of a line where a stretch ends, or where the line would turn back on its axis.
function piecesOf({ x, stretches }, indices) {
  const pieces = [];
  for (const index of indices) {
    const piece = pieces.at(-1) ?? [];
    const [first, last] = [piece[0], piece.at(-1)];
    const turns = (x[index] - x[last]) * (x[last] - x[first]) < 0;
    if (stretches[index] === stretches[last] && !turns) piece.push(index);
    else pieces.push([index]);
  }
  return pieces;
}

// A null lifts the pen.
const withGaps = (pieces) => pieces.flatMap((piece) => [null, ...piece]).slice(1);

const bandEdge = ({ spreads }, sign) => spreads.map(({ mean, deviation }) => mean + sign * (deviation || 0));

// The range of the values in the window. Runs that have diverged may leave it, unless all have.
function verticalRange(lines, window, isLog) {
  const isInWindow = (x, index) =>
    !window || ((x[index + 1] ?? x[index]) >= window[0] && (x[index - 1] ?? x[index]) <= window[1]);
  function valuesOf(line) {
    const rows = line.spreads ? [line.values, bandEdge(line, -1), bandEdge(line, 1)] : [line.values];
    const seen = rows.flatMap((row) => [...row].filter((_, index) => isInWindow(line.x, index)));
    return isLog
      ? seen.map(Math.log10)
      : seen.map((value) => (Number.isFinite(value) ? clamp(value, -LARGEST, LARGEST) : NaN));
  }
  const [lowestPeak] = extent(lines.map(({ values }) => extent(values)[1]));
  const hasBlownUp = ({ key, values }) =>
    keyFacts.get(key).direction === "min" &&
    extent(values)[1] > BLOW_UP * Math.max(Math.abs(values.find((value) => value)), lowestPeak);
  const wild = new Set(lines.filter((line) => line.hasDiverged || hasBlownUp(line)));
  const tame = lines.filter((line) => !wild.has(line));
  const all = lines.flatMap(valuesOf);
  const [tameLow, tameHigh] = extent(tame.length && bundles.length > 1 ? tame.flatMap(valuesOf) : all);
  const slack = (tameHigh - tameLow || Math.abs(tameHigh)) / 2;
  const floor = tameLow >= 0 && !isLog ? Math.max(0, tameLow - slack) : tameLow - slack;
  const isNear = (value) => !(value < floor || value > tameHigh + slack) || tameLow > tameHigh;
  const [low, high] = extent(all.filter(isNear));
  if (low > high) return {};
  const isFlat = high - low <= FLAT * Math.abs(high);
  const margin = isFlat ? Math.abs(high) / 10 || 1 : (high - low) / 20;
  return { range: [low - margin, high + margin], isCut: !all.filter(Number.isFinite).every(isNear) };
}

function bandTrace(line, floor) {
  const shown = [...line.x.keys()].filter((index) => Number.isFinite(line.values[index]));
  const [lower, upper] = [bandEdge(line, -1), bandEdge(line, 1)];
  const edge = (values, indices) => indices.map((index) => clamp(values[index], floor, LARGEST));
  const pieces = piecesOf(line, shown);
  return {
    x: withGaps(pieces.map((piece) => [...piece, ...piece.toReversed()].map((index) => line.x[index]))),
    y: withGaps(pieces.map((piece) => [...edge(upper, piece), ...edge(lower, piece.toReversed())])),
    ...{ fill: "toself", fillcolor: line.color, opacity: 0.16, line: { width: 0 } },
  };
}

function lineTraces({ x, stretches, values, smoothed, spreads, color, dash }, isLog, crowd) {
  const trace = (all, style) => {
    const shown = [...values.keys()].filter((index) => Number.isFinite(values[index]) && (!isLog || all[index] > 0));
    const pieces = piecesOf({ x, stretches }, shown);
    const row = (read) => withGaps(pieces.map((piece) => piece.map((index) => read(index, piece))));
    const isMarked = shown.length <= MARKED_POINTS && !style;
    const hasLonePoints = !isMarked && pieces.some((piece) => piece.length === 1); // No line would show those.
    const size = hasLonePoints ? row((_, piece) => (piece.length === 1 ? 4 : 0)) : shown.length > 1 ? 4 : 8;
    return {
      x: row((index) => x[index]),
      y: row((index) => clamp(all[index], -LARGEST, LARGEST)),
      mode: isMarked || hasLonePoints ? "lines+markers" : "lines",
      line: { color, dash: dash === "dash" ? "5px,3px" : dash, width: shown.length > 500 && !smoothed ? 1 : 1.7 },
      marker: { color, size, opacity: 1, line: { width: 0 } },
      ...style,
    };
  };
  const faint = { opacity: 0.3 / Math.sqrt(crowd), line: { color, width: 1 } };
  if (!smoothed) return [trace(values)];
  return spreads ? [trace(smoothed)] : [trace(values, faint), trace(smoothed)]; // A group's band shows its raw values.
}

// The raw curve is faint behind a smoothed one, so points far outside its local noise get a dot.
function spikeTrace({ x, steps, stretches, span, values, smoothed, spreads, color }) {
  if (!smoothed || spreads) return { x: [] };
  const gaps = values.map((value, index) => Math.abs(value - smoothed[index]));
  const usual = smooth({ steps, stretches, span, means: gaps, counts: gaps.map(() => 1) }, 0.7);
  const isSpike = (index) => gaps[index] < LARGEST && gaps[index] > 6 * usual[index] + 1e-6 * Math.abs(values[index]);
  const spikes = [...gaps.keys()].filter(isSpike);
  const marker = { color, size: 4 };
  return { x: spikes.map((index) => x[index]), y: spikes.map((index) => values[index]), mode: "markers", marker };
}

function nonFiniteTrace({ x, values, color }, window, unit = 1) {
  const [low, high] = window?.map((end) => end / unit) ?? extent(x);
  const all = [...values.keys()].filter((index) => !Number.isFinite(values[index]));
  const placeOf = (index) => `${values[index]} ${Math.floor((MOST_MARKS * (x[index] - low)) / (high - low))}`;
  const marked = [...Map.groupBy(all, placeOf).values()].map(([first]) => first);
  const symbolOf = (value) => (Number.isNaN(value) ? "x" : value > 0 ? "triangle-up" : "triangle-down");
  return {
    x: marked.map((index) => x[index]),
    y: marked.map(() => 0),
    yaxis: "y2",
    mode: "markers",
    marker: { color, size: 8, symbol: marked.map((index) => symbolOf(values[index])) },
  };
}

function resumeShapes(lines) {
  const shapes = new Map();
  for (const { run, x, times, color } of lines) {
    const { starts, branched } = runsById.get(run);
    const [origin, ...resumes] = starts;
    for (const resume of resumes) {
      const first = times.findIndex((time) => time >= resume - origin);
      const [name, at] = [`${run} ${resume}`, x[first]];
      if (first < 1 || shapes.get(name)?.x0 <= at) continue;
      const line = { color: isSeveral() ? color : MUTED, width: 1, dash: "2px,3px" };
      const font = { size: 10, color: line.color };
      const place = { textposition: "end", textangle: 0, xanchor: "right", yanchor: "top" };
      const label = resume === branched ? { text: "branch", font, ...place } : {};
      shapes.set(name, { type: "line", x0: at, x1: at, yref: "paper", y0: 0, y1: 1, layer: "below", line, label });
    }
  }
  return [...shapes.values()];
}
