// Panels of curves.

const DASHES = ["solid", "dash", "dot", "dashdot"];
const ROWS = ["steps", "times", "values", "means", "counts", "positions"];
const MARKED_POINTS = 40;
const LARGEST = 1e300; // Plotly's axes overflow beyond this.
const TOOLTIP_ROWS = 24;
const LOG_AXIS = { type: "log", minorloglabels: "complete", nticks: 5 };
const curvesByKey = new Map();
const axisByKey = new Map();
const systemKeys = new Set(content.system);

async function unpackCurves() {
  const planes = new Uint8Array(await (await inflate("curves")).arrayBuffer());
  const numbers = new Float64Array(planes.length / 8);
  const bytes = new Uint8Array(numbers.buffer);
  for (let plane = 0, from = 0; plane < 8; plane++) {
    for (let to = plane; to < bytes.length; to += 8) bytes[to] = planes[from++];
  }
  const keys = [...new Set(content.panels.flatMap(([, , keys]) => keys))];
  const count = content.owners.reduce((sum, owners, place) => sum + owners.length * (content.axes[place] ? 2 : 1), 0);
  const rowLength = (numbers.length - 2 * count) / ROWS.length;
  let [header, offset] = [0, 2 * count];
  function nextPoints() {
    const [logged, kept, start] = [numbers[header++], numbers[header++], offset];
    offset += kept;
    const row = (number) => numbers.subarray(start + number * rowLength, start + number * rowLength + kept);
    return { logged, ...Object.fromEntries(ROWS.map((name, number) => [name, row(number)])) };
  }
  keys.forEach((key, place) => {
    const axis = content.axes[place];
    // `placed` has the points that have a position on the key's own axis.
    curvesByKey.set(key, content.owners[place].map((run) => ({ key, run, ...nextPoints(), placed: axis && nextPoints() })));
    axisByKey.set(key, axis);
  });
}

// Whether another training begins at this point.
const startsOver = (steps, index) => steps[index] <= steps[index - 1];

// An exponential average over both sides of each point, so that it does not lag. Its reach is a share of the
// curve's length, so that one setting suits a loss at every step and a score at every epoch.
function smooth({ steps, means, counts }, amount) {
  const reach = (Math.max(...steps) - Math.min(...steps)) * 0.05 * amount ** 2 || 1;
  const [sums, weights] = [new Float64Array(steps.length), new Float64Array(steps.length)];
  for (const direction of [1, -1]) {
    let [sum, weight] = [0, 0];
    for (let index = direction > 0 ? 0 : steps.length - 1; index in steps; index += direction) {
      const gap = direction * (steps[index] - steps[index - direction]);
      const decay = gap > 0 ? Math.exp(-gap / reach) : 0; // Nothing carries over from another training.
      const count = Number.isFinite(means[index]) ? counts[index] : 0;
      const own = count && count * means[index];
      [sum, weight] = [sum * decay + own, weight * decay + count];
      sums[index] += sum - own / 2; // Both passes meet the point itself.
      weights[index] += weight - count / 2;
    }
  }
  return sums.map((sum, index) => sum / weights[index]);
}

function timeAxis(curves) {
  const longest = Math.max(...curves.map((curve) => curve.times.at(-1)));
  const [unit, ticksuffix] = longest < 300 ? [1, " s"] : longest < 10800 ? [60, " min"] : [3600, " h"];
  const placed = curves.map((curve) => ({ ...curve, x: curve.times.map((time) => time / unit) }));
  return { label: "time since the run started", curves: placed, layout: { ticksuffix }, notes: [] };
}

function stepAxis(curves, notes = []) {
  const placed = curves.map((curve) => ({ ...curve, x: curve.steps }));
  return { label: "step", curves: placed, layout: { exponentformat: "SI" }, notes };
}

function ownAxis(curves, name) {
  const drawn = curves.filter(({ placed }) => placed.logged);
  if (!drawn.length) return stepAxis(curves, [`no ${name} at these steps`]);
  const nameOf = ({ run, key }) => (runs.length > 1 ? `${runs[run].label} · ${key}` : key);
  const absent = curves.filter(({ placed }) => !placed.logged).map(nameOf);
  const unplaced = drawn.reduce((sum, { logged, placed }) => sum + logged - placed.logged, 0);
  const notes = [
    absent.length && `not drawn, for lack of ${name}: ${absent.join(", ")}`,
    unplaced && `${plural(unplaced, "point")} with no ${name} left out`,
  ];
  const placed = drawn.map((curve) => ({ ...curve, ...curve.placed, x: curve.placed.positions }));
  return { label: name, isOwn: true, curves: placed, layout: { exponentformat: "SI" }, notes };
}

// Returns the axis's label and layout, the curves with their `x`, and notes on what is not drawn.
function horizontalAxis(curves) {
  if (controls.axis.value === "time" || curves.some(({ key }) => systemKeys.has(key))) return timeAxis(curves);
  const names = [...new Set(curves.map(({ key }) => axisByKey.get(key)))];
  if (controls.axis.value === "step" || !names.some(Boolean)) return stepAxis(curves);
  return names.length > 1 ? stepAxis(curves, ["these keys have different axes"]) : ownAxis(curves, names[0]);
}

function lineTraces({ x, steps, values, smoothed, color, dash }, isLog, crowd) {
  const trace = (all, style) => {
    const shown = [...values.keys()].filter((index) => Number.isFinite(values[index]) && (!isLog || all[index] > 0));
    // A null lifts the pen between two trainings.
    const withGaps = (read) =>
      shown.flatMap((index, place) => (steps[index] <= steps[shown[place - 1]] ? [null, read(index)] : [read(index)]));
    return {
      x: withGaps((index) => x[index]),
      y: withGaps((index) => Math.max(-LARGEST, Math.min(LARGEST, all[index]))),
      mode: shown.length <= MARKED_POINTS && !style ? "lines+markers" : "lines",
      line: { color, dash: dash === "dash" ? "5px,3px" : dash, width: shown.length > 500 && !smoothed ? 1 : 1.7 },
      marker: { color, size: shown.length > 1 ? 4 : 8 },
      ...style,
    };
  };
  const faint = { opacity: 0.3 / Math.sqrt(crowd), line: { color, width: 1 } };
  return smoothed ? [trace(values, faint), trace(smoothed)] : [trace(values)];
}

// The raw curve is faint behind a smoothed one, so points far outside its local noise get a dot.
function spikeTrace({ x, steps, values, smoothed, color }) {
  if (!smoothed) return { x: [] };
  const gaps = values.map((value, index) => Math.abs(value - smoothed[index]));
  const usual = smooth({ steps, means: gaps, counts: gaps.map(() => 1) }, 0.7);
  const isSpike = (index) => gaps[index] < LARGEST && gaps[index] > 6 * usual[index] + 1e-6 * Math.abs(values[index]);
  const spikes = [...gaps.keys()].filter(isSpike);
  const marker = { color, size: 4 };
  return { x: spikes.map((index) => x[index]), y: spikes.map((index) => values[index]), mode: "markers", marker };
}

function nonFiniteTrace({ x, values, color }) {
  const marked = [...values.keys()].filter((index) => !Number.isFinite(values[index]));
  const symbolOf = (value) => (Number.isNaN(value) ? "x" : value > 0 ? "triangle-up" : "triangle-down");
  return {
    x: marked.map((index) => x[index]),
    y: marked.map((index) => (values[index] < 0 ? 0.03 : 0.97)),
    yaxis: "y2",
    mode: "markers",
    marker: { color, size: 8, symbol: marked.map((index) => symbolOf(values[index])) },
  };
}

function resumeShapes(lines) {
  const shapes = new Map();
  for (const { run, x, times, color } of lines) {
    const [origin, ...resumes] = runs[run].starts;
    for (const resume of resumes) {
      const first = times.findIndex((time) => time >= resume - origin);
      const [name, at] = [`${run} ${resume}`, x[first]];
      if (first < 1 || shapes.get(name)?.x0 <= at) continue;
      const line = { color: runs.length > 1 ? color : MUTED, width: 1, dash: "2px,3px" };
      shapes.set(name, { type: "line", x0: at, x1: at, yref: "paper", y0: 0, y1: 1, layer: "below", line });
    }
  }
  return [...shapes.values()];
}

function hoverRows(lines, at, namesKeys, axis) {
  // The nearest point of each training.
  function nearest({ x, steps }) {
    const found = [0];
    for (let index = 1; index < x.length; index++) {
      if (startsOver(steps, index)) found.push(index);
      else if (Math.abs(x[index] - at) < Math.abs(x[found.at(-1)] - at)) found[found.length - 1] = index;
    }
    return found;
  }
  const rows = lines
    .flatMap((line) => nearest(line).map((index) => [line, index]))
    .sort(([one, here], [other, there]) => other.values[there] - one.values[here])
    .map(([{ run, key, color, dash, values, smoothed, x, steps, times }, index]) => [
      [swatch(color, dash), [runs.length > 1 && runs[run].label, namesKeys && key].filter(Boolean).join(" · ")],
      formatNumber(values[index]),
      ...(smoothed ? [formatNumber(smoothed[index])] : []),
      ...(axis.isOwn ? [formatNumber(x[index])] : []),
      systemKeys.has(key) ? "–" : steps[index].toLocaleString("en"),
      formatDuration(times[index]),
    ]);
  if (rows.length > TOOLTIP_ROWS) rows.splice(TOOLTIP_ROWS, Infinity, [`and ${rows.length - TOOLTIP_ROWS} more`]);
  const optional = [lines[0]?.smoothed && "smoothed", axis.isOwn && axis.label].filter(Boolean);
  return [["", "value", ...optional, "step", "time"], ...rows];
}

function curveCard([, title, keys]) {
  const [plot, legend] = [element("div", { className: "plot" }), element("div", { className: "legend" })];
  const axisLabel = element("div", { className: "axis-label" });
  // Colour tells runs apart, and dashes keys. With one run, colour is free to tell keys apart.
  const styleOf = (place, color) =>
    runs.length > 1 ? { color, dash: DASHES[place % DASHES.length] } : { color: colorOf(place), dash: "solid" };
  const hiddenKeys = new Set();

  function legendEntry(key, place) {
    const [{ color, dash }, [curve]] = [styleOf(place, MUTED), curvesByKey.get(key)];
    if (!curve) return element("span", {}, `${key}: not logged`);
    const last = runs.length === 1 && element("b", { title: "Last value" }, formatNumber(curve.values.at(-1)));
    if (keys.length === 1) return last && element("span", {}, swatch(color, dash), "last", last);
    const onclick = () => {
      if (!hiddenKeys.delete(key)) hiddenKeys.add(key);
      draw();
    };
    const properties = { type: "button", title: "Show or hide", ariaPressed: `${!hiddenKeys.has(key)}`, onclick };
    return element("button", properties, swatch(color, dash), key, last);
  }

  function draw() {
    const curves = keys
      .flatMap((key, place) => curvesByKey.get(key).map((one) => ({ ...one, ...styleOf(place, colorOf(one.run)) })))
      .filter((curve) => !hiddenRuns.has(curve.run) && !hiddenKeys.has(curve.key));
    const [axis, amount] = [horizontalAxis(curves), controls.smoothing.valueAsNumber];
    const lines = axis.curves.map((curve) => ({ ...curve, smoothed: amount && smooth(curve, amount) }));
    const holds = (test) => lines.some((line) => line.values.some(test));
    const isLog = controls.scale.value === "log" && holds((value) => value > 0 && value < Infinity);
    const traces = lines.map((line) => lineTraces(line, isLog, runs.length - hiddenRuns.size));
    const shapes = resumeShapes(lines);
    const marks = [...lines.map(spikeTrace), ...lines.map(nonFiniteTrace)].filter((trace) => trace.x.length);
    drawPlot(plot, [...traces.flatMap((both) => both.slice(0, -1)), ...traces.map((both) => both.at(-1)), ...marks], {
      xaxis: { ...axis.layout, uirevision: `${axis.isOwn} ${axis.label}`, visible: lines.length > 0 },
      yaxis: { type: "linear", ...(isLog && LOG_AXIS), uirevision: `${isLog}`, visible: lines.length > 0 },
      yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
      uirevision: "kept",
      shapes,
    });
    onHover(plot, (at) => hoverRows(lines, at, keys.length > 1, axis));
    axisLabel.textContent = lines.length ? axis.label : "";
    const longest = Math.max(0, ...lines.filter((line) => line.logged > line.steps.length).map((line) => line.logged));
    const notes = [
      ...axis.notes,
      lines.some(({ steps }) => steps.some((_, index) => startsOver(steps, index))) && "steps repeat: a line for each training",
      holds(Number.isNaN) && "× NaN",
      holds((value) => value === Infinity) && "▲ +inf",
      holds((value) => value === -Infinity) && "▼ -inf",
      shapes.length && "┊ resumed",
      isLog && holds((value) => value <= 0 && value > -Infinity) && "values ≤ 0 hidden",
      controls.scale.value === "log" && !isLog && "linear: no value > 0",
      longest && `thinned from ${plural(longest, "point")}`,
    ];
    legend.replaceChildren(
      ...keys.map(legendEntry).filter(Boolean),
      ...notes.filter(Boolean).map((note) => element("span", { className: "note" }, note)),
    );
  }
  return card(title, draw, plot, axisLabel, legend);
}
