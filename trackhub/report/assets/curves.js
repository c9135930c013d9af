// Panels of curves.

const DASHES = ["solid", "dash", "dot", "dashdot"];
const TOOLTIP_ROWS = 24;
const NARROW = { width: 640, rows: 5 }; // There, names take several lines.
const LEGEND_ENTRIES = 12;
const NEARBY_CARDS = 80; // More than one press of "Show more" adds.
const LOG_AXIS = { type: "log", minorloglabels: "complete", nticks: 5 };
const KEY_AXIS = "key:"; // `view.axis` is this and a key, or "own", "step" or "time".

const isSystemKey = (key) => key.startsWith("system/");
const hasOwnAxes = () => content.keys.some(([, axis]) => axis);
const axisChoice = () => view.axis || (hasOwnAxes() ? "own" : "step");
// Unsmoothed, one noisy run covers the next.
const smoothing = () => clamp(Number(view.smoothing || (isSeveral() ? 0.3 : 0)) || 0, 0, 1);

// What a panel's keys are to be plotted against: `byTime`, a `key`, or else the step.
function wantedAxis(keys) {
  const choice = axisChoice();
  if (choice === "time" || keys.some(isSystemKey)) return { byTime: true };
  if (choice.startsWith(KEY_AXIS)) return { key: choice.slice(KEY_AXIS.length) };
  const names = [...new Set(keys.map((key) => keyFacts.get(key)?.axis))];
  if (choice === "step" || !names.some(Boolean)) return {};
  return names.length > 1 ? { note: "these keys have different axes" } : { key: names[0] };
}

function timeAxis(curves) {
  const [, longest] = extent(curves.map((curve) => curve.times.at(-1)));
  const [unit, ticksuffix] = longest < 300 ? [1, " s"] : longest < 10800 ? [60, " min"] : [3600, " h"];
  const placed = curves.map((curve) => ({ ...curve, x: curve.times.map((time) => time / unit) }));
  return { label: "time since the run started", curves: placed, layout: { ticksuffix }, unit, notes: [] };
}

function keyAxis(curves, name) {
  const titleOf = ({ run, key }) => (isSeveral() ? `${runsById.get(run).short} · ${key}` : key);
  const [absent, drawn] = [true, false].map((lacks) =>
    curves.filter((one) => (!one.logged && one.unplaced > 0) === lacks),
  );
  const unplaced = drawn.reduce((sum, curve) => sum + curve.unplaced, 0);
  const names = absent.length > LEGEND_ENTRIES ? plural(absent.length, "curve") : absent.map(titleOf).join(", ");
  const notes = [
    absent.length && `not drawn, for lack of ${name}: ${names}`,
    unplaced && `${plural(unplaced, "point")} with no ${name} left out`,
    drawn.some((curve) => curve.isEstimate) && `${name} is interpolated`,
  ];
  const placed = drawn.map((curve) => ({ ...curve, x: curve.positions }));
  return { label: name, isKey: true, all: curves, curves: placed, layout: { exponentformat: "SI" }, notes };
}

// Returns the axis's label and layout, the curves with their `x`, and notes on what is not drawn.
async function placedCurves(runs, keys, wanted, window, nearby) {
  const curves = await source.curves(runs, keys, wanted, window, nearby);
  if (wanted.byTime) return timeAxis(curves);
  if (wanted.key === undefined) {
    const placed = curves.map((curve) => ({ ...curve, x: curve.steps }));
    return { label: "step", curves: placed, layout: { exponentformat: "SI" }, notes: [wanted.note] };
  }
  const axis = keyAxis(curves, wanted.key);
  return axis.curves.length ? axis : placedCurves(runs, keys, { note: `no ${wanted.key} at these steps` }, window);
}

// The points of each stretch that are nearest. There may be several at one place. Of those within
// `reach`, the pointer's height chooses, or a spike could be read on one pixel only.
function nearestPoints(line, at, height, reach) {
  return [...stretchesOf(line).values()].flatMap((indices) => {
    const gapOf = (index) => Math.abs(line.x[index] - at);
    const near = indices.filter((index) => gapOf(index) < reach && Number.isFinite(line.values[index]));
    const costOf = near.length ? (index) => Math.abs(line.values[index] - height) : gapOf;
    const candidates = near.length ? near : indices;
    const nearest = candidates.reduce((found, index) => (costOf(index) < costOf(found) ? index : found));
    return indices.filter((index) => line.x[index] === line.x[nearest]);
  });
}

function pointCells({ key, values, smoothed, x, steps, times, isEstimate }, index, axis) {
  return [
    formatExactly(values[index]),
    ...(smoothed ? [formatNumber(smoothed[index])] : []),
    ...(axis.isKey ? [`${isEstimate ? "≈ " : ""}${formatExactly(x[index])}`] : []),
    isSystemKey(key) ? "–" : steps[index].toLocaleString("en"),
    formatDuration(times[index]),
  ];
}

function groupCells({ spreads, x }, index, axis) {
  const { mean, deviation, count, smoothed, isEstimate } = spreads[index];
  const about = isEstimate ? "≈ " : "";
  const place = axis.unit ? formatDuration(x[index] * axis.unit) : formatExactly(x[index]);
  const spread = [count ? about + formatExactly(mean) : "–", count > 1 ? about + formatNumber(deviation, 3) : "–"];
  return [...spread, ...(smoothing() ? [formatNumber(smoothed)] : []), count, place];
}

// The best values come first, and the line that is nearest to the pointer is always among the rows.
function hoverRows(lines, [at, height, { reach }], namesKeys, axis) {
  if (!lines.length) return [];
  const sign = keyFacts.get(lines[0].key).direction === "min" ? 1 : -1;
  const valueOf = ([line, index]) => (Number.isNaN(line.values[index]) ? null : line.values[index]);
  const points = lines
    .flatMap((line) => nearestPoints(line, at, height, reach).map((index) => [line, index]))
    .sort(byValue(valueOf, sign));
  const gapOf = ([line, index]) => Math.abs((line.smoothed || line.values)[index] - height);
  const nearest = points.reduce((found, point) => (gapOf(point) < gapOf(found) ? point : found));
  const room = innerWidth > NARROW.width ? TOOLTIP_ROWS : NARROW.rows;
  const shown = points.filter((point, place) => place < room || point === nearest);
  const rows = shown.map((point) => {
    const [line, index] = point;
    const name = [isSeveral() && line.bundle.label, namesKeys && line.key].filter(Boolean).join(" · ");
    const cells = [
      [swatch(line.color, line.dash), name],
      ...(line.spreads ? groupCells : pointCells)(line, index, axis),
    ];
    return Object.assign(cells, { isNearest: point === nearest && points.length > 1 });
  });
  if (shown.length < points.length) rows.push([`and ${points.length - shown.length} more`]);
  const optional = [lines[0].smoothed && "smoothed", axis.isKey && axis.label].filter(Boolean);
  const ofGroups = ["mean", "deviation", ...(smoothing() ? ["smoothed"] : []), "runs", axis.unit ? "time" : axis.label];
  return [["", ...(lines[0].spreads ? ofGroups : ["value", ...optional, "step", "time"])], ...rows];
}

function runLegend(lines, swatchOf) {
  const present = new Set(lines.map(({ bundle }) => bundle));
  const all = isSeveral() ? bundles.filter((bundle) => present.has(bundle)) : [];
  const entries = all.map((bundle) => {
    const { label, members } = bundle;
    const diverged = members.filter((run) => run.diverged.length).length;
    const size = isGrouped() && ` (${members.length}${diverged ? `, ${diverged} diverged` : ""})`;
    return element("span", { title: members.map((run) => run.label).join("\n") }, swatchOf(bundle), label, size);
  });
  const rest = entries.splice(LEGEND_ENTRIES);
  const forPictures = element("template"); // A saved picture has no table beside it, and so names these too.
  forPictures.content.append(...rest);
  return [entries, rest.length > 0 && [element("small", {}, `and ${rest.length} more, as in the table`), forPictures]];
}

function curveNotes(curves, isLog) {
  const holds = (test) => curves.some((curve) => curve.values.some(test));
  const [, longest] = extent(curves.filter((curve) => curve.logged > curve.kept).map((curve) => curve.logged));
  return [
    curves.some(({ stretches }) => stretches.at(-1) > 0) && "a new line begins where the steps go back",
    holds(Number.isNaN) && "× NaN",
    holds((value) => value === Infinity) && "▲ +inf",
    holds((value) => value === -Infinity) && "▼ -inf",
    isLog && holds((value) => value <= 0 && value > -Infinity) && "values ≤ 0 hidden",
    view.scale === "log" && !isLog && curves.length && "linear: no value > 0",
    longest > 0 && `thinned from ${plural(longest, "point")}`,
    isGrouped() && curves.length && "mean ± standard deviation",
  ];
}

function reaches(places, [from, to], unit = 1) {
  const [low, high] = extent(places);
  return low * unit <= to && high * unit >= from;
}

function keysNear(card) {
  const cards = [...byId("panels").querySelectorAll(".card")].filter(({ keys }) => keys);
  const first = Math.max(0, cards.indexOf(card) - NEARBY_CARDS / 4);
  return cards.slice(first, first + NEARBY_CARDS).flatMap(({ keys }) => keys).slice(0, KEYS_AT_ONCE);
}

// `findKeys` is for a panel whose keys depend on the runs. It gives them, and a note.
function curveCard([section, title, keys], findKeys) {
  const id = section === "Views" ? `view ${title}` : title;
  const frame = plotFrame(id, title);
  const [axisLabel, legend] = [element("div", { className: "axis-label" }), element("div", { className: "legend" })];
  const runsLegend = element("div", { className: "legend runs" });
  const isOff = (key) => view.off.has(`${id}: ${key}`);
  // Colour tells runs apart, and dashes keys. With one run, or too many keys for the dashes, it is the other way round.
  const isColorByKey = () => !isSeveral() || keys.length > DASHES.length;
  const dashAt = (place) => DASHES[place % DASHES.length] ?? "solid";
  function styleOf(key, bundle) {
    if (isColorByKey()) return { color: key ? colorAt(keys.indexOf(key)) : MUTED, dash: dashAt(bundles.indexOf(bundle)) };
    return { color: bundle?.color ?? MUTED, dash: dashAt(keys.indexOf(key)) };
  }
  const runSwatch = (bundle) => swatch(styleOf(null, bundle).color, styleOf(null, bundle).dash);

  function keyEntry(key, curves) {
    const [{ color, dash }, curve] = [styleOf(key), curves.find((one) => one.key === key)];
    if (!curve && !isOff(key)) return bundles.length > 0 && element("span", {}, `${key}: not logged`);
    const last = !isSeveral() && curve && element("b", { title: "Last value" }, formatNumber(curve.last));
    if (keys.length === 1) return last && element("span", {}, swatch(color, dash), "last", last);
    const onclick = () => {
      setMember(view.off, `${id}: ${key}`);
      redraw([made]);
    };
    return button(
      { name: key, title: "Show or hide", ariaPressed: `${!isOff(key)}`, onclick },
      swatch(color, dash),
      key,
      last,
    );
  }

  function show(axis, window, note) {
    const curves = axis.curves
      .filter((curve) => curve.kept && bundleOf.has(curve.run))
      .map((curve) => {
        const [bundle, hasDiverged] = [bundleOf.get(curve.run), runsById.get(curve.run).diverged.length > 0];
        const smoothed = smoothing() && smooth(curve, smoothing());
        return { ...curve, ...styleOf(curve.key, bundle), bundle, hasDiverged, smoothed };
      });
    const groups = Map.groupBy(curves, ({ key, bundle }) => `${bundles.indexOf(bundle)} ${key}`);
    const lines = isGrouped() ? [...groups.values()].map(groupLine) : curves;
    const isLog =
      view.scale === "log" && lines.some(({ values }) => values.some((value) => value > 0 && value < Infinity));
    const { range, isCut } = verticalRange(
      lines,
      window?.map((end) => end / (axis.unit ?? 1)),
      isLog,
    );
    const traces = lines.map((line) => lineTraces(line, isLog, bundles.length));
    const bands = isGrouped() ? lines.map((line) => bandTrace(line, isLog ? 1 / LARGEST : -LARGEST)) : [];
    const nonFinite = curves.map((curve) => nonFiniteTrace(curve, window, axis.unit));
    const marks = [...lines.map(spikeTrace), ...nonFinite].filter((trace) => trace.x.length);
    const shapes = isGrouped() ? [] : resumeShapes(lines);
    // The marks of NaN get a strip above the scale, where they cannot be taken for values.
    const domain = [0, marks.some(({ yaxis }) => yaxis) ? 0.92 : 1];
    const layout = {
      xaxis: { ...axis.layout, visible: lines.length > 0 },
      yaxis: { type: "linear", ...(isLog && LOG_AXIS), range, autorange: !range, domain, visible: lines.length > 0 },
      yaxis2: { domain: [0.93, 1], range: [-1, 1], visible: false },
      shapes,
    };
    const behind = [...bands, ...traces.flatMap((both) => both.slice(0, -1))];
    drawPlot(frame, [...behind, ...traces.map((both) => both.at(-1)), ...marks], layout, {
      rowsAt: (...place) => hoverRows(lines, place, keys.length > 1, axis),
      stops: () => lines.flatMap(({ x }) => [...x]),
      unit: axis.unit,
    });
    axisLabel.textContent = lines.length ? axis.label : "";
    made.table = () => curvesTable(curves, axis);
    const isBlank = window && bundles.length && !lines.some(({ x }) => reaches(x, window, axis.unit));
    const notes = [
      note,
      ...axis.notes,
      ...curveNotes(curves, isLog),
      shapes.some(({ label }) => !label.text) && "┊ resumed",
      isCut && "a run that blew up leaves the scale",
      !bundles.length && "no run is chosen",
      isBlank && "no points in this zoom",
      isBlank && drawnRuns().some(({ starts }) => starts.length > 1) && "a resume may have taken them back",
    ];
    refill(runsLegend, runLegend(lines, runSwatch));
    refill(
      legend,
      keys.map((key) => keyEntry(key, axis.all ?? axis.curves)),
      asNotes(notes),
    );
  }

  async function draw() {
    const found = await findKeys?.();
    keys = found?.keys ?? keys;
    const [shownKeys, window] = [keys.filter((key) => !isOff(key)), zoomWindow(id)];
    const axis = await placedCurves(drawnRuns(), shownKeys, wantedAxis(shownKeys), window, keysNear(made));
    if (made.isConnected) show(axis, window, found?.note);
  }
  const made = card(id, title, draw, frame, axisLabel, legend, runsLegend);
  return Object.assign(made, { keys });
}
