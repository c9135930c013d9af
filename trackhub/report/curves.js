// Panels of curves.

const DASHES = ["solid", "dash", "dot", "dashdot"];
const MARKED_POINTS = 40;
const LARGEST = 1e300; // Plotly's axes overflow beyond this.
const TOOLTIP_ROWS = 24;
const LOG_AXIS = { type: "log", minorloglabels: "complete", nticks: 5 };
const curvesByKey = new Map();

async function unpackCurves() {
  const planes = new Uint8Array(await (await inflate("curves")).arrayBuffer());
  const numbers = new Float64Array(planes.length / 8);
  const bytes = new Uint8Array(numbers.buffer);
  for (let plane = 0, from = 0; plane < 8; plane++) {
    for (let to = plane; to < bytes.length; to += 8) bytes[to] = planes[from++];
  }
  const keys = [...new Set(content.panels.flatMap(([, , keys]) => keys))];
  const tableStart = 2 * content.owners.flat().length;
  const rowLength = (numbers.length - tableStart) / 5;
  let [header, offset] = [0, tableStart];
  keys.forEach((key, place) => {
    const curves = content.owners[place].map((run) => {
      const [logged, kept, start] = [numbers[header++], numbers[header++], offset];
      offset += kept;
      const row = (number) => numbers.subarray(start + number * rowLength, start + number * rowLength + kept);
      return { key, run, logged, steps: row(0), times: row(1), values: row(2), means: row(3), counts: row(4) };
    });
    curvesByKey.set(key, curves);
  });
}

// An exponential average over both sides of each point, so that it does not lag. Its reach is a share of the
// curve's length, so that one setting suits a loss at every step and a score at every epoch.
function smooth({ steps, means, counts }, amount) {
  const reach = (steps.at(-1) - steps[0]) * 0.05 * amount ** 2 || 1;
  const [sums, weights] = [new Float64Array(steps.length), new Float64Array(steps.length)];
  for (const direction of [1, -1]) {
    let [sum, weight] = [0, 0];
    for (let index = direction > 0 ? 0 : steps.length - 1; index in steps; index += direction) {
      const decay = Math.exp(-Math.abs(steps[index] - (steps[index - direction] ?? steps[index])) / reach);
      const count = Number.isFinite(means[index]) ? counts[index] : 0;
      const own = count && count * means[index];
      [sum, weight] = [sum * decay + own, weight * decay + count];
      sums[index] += sum - own / 2; // Both passes meet the point itself.
      weights[index] += weight - count / 2;
    }
  }
  return sums.map((sum, index) => sum / weights[index]);
}

function horizontalAxis(curves) {
  if (controls.axis.value === "step") return { read: (curve) => curve.steps, layout: { exponentformat: "SI" } };
  const longest = Math.max(...curves.map((curve) => curve.times.at(-1)));
  const [unit, ticksuffix] = longest < 300 ? [1, " s"] : longest < 10800 ? [60, " min"] : [3600, " h"];
  return { read: (curve) => curve.times.map((time) => time / unit), layout: { ticksuffix } };
}

function lineTraces({ x, values, smoothed, color, dash }, isLog, crowd) {
  const trace = (all, style) => {
    const shown = [...values.keys()].filter((index) => Number.isFinite(values[index]) && (!isLog || all[index] > 0));
    return {
      x: shown.map((index) => x[index]),
      y: shown.map((index) => Math.max(-LARGEST, Math.min(LARGEST, all[index]))),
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

function hoverRows(lines, at, namesKeys) {
  const nearest = ({ x }) =>
    x.reduce((best, value, index) => (Math.abs(value - at) < Math.abs(x[best] - at) ? index : best), 0);
  const rows = lines
    .map((line) => [line, nearest(line)])
    .sort(([one, here], [other, there]) => other.values[there] - one.values[here])
    .map(([{ run, key, color, dash, values, smoothed, steps, times }, index]) => [
      [swatch(color, dash), [runs.length > 1 && runs[run].label, namesKeys && key].filter(Boolean).join(" · ")],
      formatNumber(values[index]),
      ...(smoothed ? [formatNumber(smoothed[index])] : []),
      steps[index].toLocaleString("en"),
      formatDuration(times[index]),
    ]);
  if (rows.length > TOOLTIP_ROWS) rows.splice(TOOLTIP_ROWS, Infinity, [`and ${rows.length - TOOLTIP_ROWS} more`]);
  return [["", "value", ...(lines[0]?.smoothed ? ["smoothed"] : []), "step", "time"], ...rows];
}

function curveCard([, title, keys]) {
  const [plot, legend] = [element("div", { className: "plot" }), element("div", { className: "legend" })];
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
    const lines = curves.map((curve) => ({ ...curve, x: axis.read(curve), smoothed: amount && smooth(curve, amount) }));
    const holds = (test) => lines.some((line) => line.values.some(test));
    const isLog = controls.scale.value === "log" && holds((value) => value > 0 && value < Infinity);
    const traces = lines.map((line) => lineTraces(line, isLog, runs.length - hiddenRuns.size));
    const shapes = resumeShapes(lines);
    const marks = [...lines.map(spikeTrace), ...lines.map(nonFiniteTrace)].filter((trace) => trace.x.length);
    drawPlot(plot, [...traces.flatMap((both) => both.slice(0, -1)), ...traces.map((both) => both.at(-1)), ...marks], {
      xaxis: { ...axis.layout, uirevision: controls.axis.value, visible: lines.length > 0 },
      yaxis: { type: "linear", ...(isLog && LOG_AXIS), uirevision: `${isLog}`, visible: lines.length > 0 },
      yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
      uirevision: "kept",
      shapes,
    });
    onHover(plot, (at) => hoverRows(lines, at, keys.length > 1));
    const longest = Math.max(0, ...lines.filter((line) => line.logged > line.steps.length).map((line) => line.logged));
    const notes = [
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
  return card(title, draw, plot, legend);
}
