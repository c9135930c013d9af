// Thousands of keys: ordering them by their values, and one panel for all that match a pattern.

const OVERLAID_KEYS = 20;
const HEAT = { rows: 50, columns: 100, labels: 6 };
const ORDERS = { name: "Sort by name", highest: "Sort by highest value", growth: "Sort by growth" };

const keysMatching = (patterns) => {
  const tests = patterns.map((pattern) => (keyFacts.has(pattern) ? (key) => key === pattern : globTest(pattern)));
  return [...keyFacts.keys()].filter((key) => tests.some((test) => test(key))).sort(naturally);
};

// Growth is how many times its lowest value a curve reached afterwards. An end that is not finite beats any number.
function measuresOf([lowest, highest, isRising, last]) {
  if (!Number.isFinite(last)) return { highest: Number.MAX_VALUE, growth: Number.MAX_VALUE };
  return { highest, growth: lowest > 0 ? (isRising ? highest : last) / lowest : 0 };
}

// Returns some items by the highest or the growth of their keys in the drawn runs, the largest first.
async function largestFirst(items, keysOf, order) {
  const extremes = Map.groupBy(await source.extremes(drawnRuns()), ([key]) => key);
  const measured = items.map((item) => {
    const all = keysOf(item).flatMap((key) => (extremes.get(key) ?? []).map(([, ...rest]) => measuresOf(rest)));
    return { item, sizes: [order, "highest"].map((name) => extent(all.map((measures) => measures[name]))[1]) };
  });
  const bySize = (place) => (one, other) => other.sizes[place] - one.sizes[place] || 0;
  return measured.sort(inTurn([bySize(0), bySize(1)])).map(({ item }) => item);
}

// Each cell has its point of the largest size, so that no spike is lost among many keys or steps.
function heatCells(curves, keys, window) {
  const [low, high] = window ?? extent(curves.flatMap(({ steps }) => extent(steps)));
  const [, most] = extent(curves.map(({ kept, logged }) => (kept < logged ? Math.ceil(kept / 4) : kept)));
  const columns = clamp(most, 1, HEAT.columns);
  const width = (high - low) / (columns - 1 || 0.5) || 1;
  const start = columns > 1 ? low : (low + high) / 2;
  const keysPerRow = Math.ceil(keys.length / HEAT.rows);
  const rowOf = new Map(keys.map((key, place) => [key, Math.floor(place / keysPerRow)]));
  const cells = Array.from({ length: Math.ceil(keys.length / keysPerRow) }, () => Array(columns).fill(null));
  const columnOf = (step) => clamp(Math.round((step - start) / width), 0, columns - 1);
  for (const { key, steps, values } of curves) {
    const row = cells[rowOf.get(key)];
    values.forEach((value, index) => {
      const [step, size] = [steps[index], Number.isNaN(value) ? Infinity : Math.abs(value)];
      const isLarger = !(row[columnOf(step)]?.size >= size);
      if (step >= low && step <= high && isLarger) row[columnOf(step)] = { key, step, value, size };
    });
  }
  return { cells, columnOf, keysPerRow, start, width, x: cells[0].map((_, column) => start + column * width) };
}

function drawHeatMap(frame, curves, keys, window) {
  const { cells, columnOf, keysPerRow, start, width, x } = heatCells(curves, keys, window);
  const points = cells.flat().filter(Boolean);
  const [least, most] = extent(points.map(({ value }) => value || NaN));
  const isLog = least > 0 && (view.scale === "log" || most > 100 * least);
  const shade = (value) => (isLog ? Math.log10(Math.max(value, least)) : clamp(value, -LARGEST, LARGEST));
  const z = cells.map((row) => row.map((cell) => (Number.isFinite(cell?.value) ? shade(cell.value) : null)));
  const ticks = least <= most ? [least, most] : [];
  const colorbar = { thickness: 8, outlinewidth: 0, tickvals: ticks.map(shade) };
  colorbar.ticktext = ticks.map((value) => formatNumber(Number(value.toPrecision(3))));
  const broken = cells.flatMap((row, y) => row.flatMap((cell, at) => (cell?.size === Infinity ? [[x[at], y]] : [])));
  const marker = { symbol: "x", size: 6, color: "#dc3a55" };
  const traces = [
    { type: "heatmap", x0: start, dx: width, z, colorscale: "Viridis", colorbar },
    { x: broken.map(([at]) => at), y: broken.map(([, y]) => y), mode: "markers", marker },
  ];
  const tickvals = [...cells.keys()].filter((row) => row % Math.ceil(cells.length / HEAT.labels) === 0);
  const ticktext = tickvals.map((row) => new Option(cut(keys[row * keysPerRow], 18)).innerHTML);
  function rowsAt(step, height, { isByKeys }) {
    const column = cells.map((row) => row[columnOf(step)]);
    const [largest] = column.filter(Boolean).sort((one, other) => other.size - one.size || 0);
    const pointed = isByKeys ? null : column[Math.round(height)];
    const row = (cell) => [cell.key, formatExactly(cell.value), formatNumber(cell.step), cell === largest && "largest"];
    return [["", "value", "step", ""], ...[...new Set([pointed, largest])].filter(Boolean).map(row)];
  }
  const xaxis = { exponentformat: "SI", showgrid: false, range: [start - width / 2, x.at(-1) + width / 2] };
  const yaxis = { tickvals, ticktext, showgrid: false, range: [cells.length - 0.5, -0.5] };
  drawPlot(frame, traces, { xaxis, yaxis }, { rowsAt, stops: () => x });
  return [
    keysPerRow > 1 && `${keysPerRow} keys a row`,
    "each cell has its largest value",
    isLog && "log colours",
    broken.length && "× NaN or infinite",
  ];
}

// A heat map is of one run: the best that has the keys, unless another is picked.
function heatMapCard(id, title, patterns) {
  const [frame, legend] = [plotFrame(id, title), element("div", { className: "legend" })];
  const picker = element("select", { ariaLabel: "Run of the heat map", onchange: () => redraw([made]) });
  async function draw() {
    fillOptions(picker, [["", "best run"], ...drawnRuns().map((run) => [run.id, nameOf(run)])]);
    picker.hidden = drawnRuns().length < 2;
    const [all, window] = [keysMatching(patterns), zoomWindow(id)];
    let curves = [];
    for (const run of drawnRuns().filter((run) => !picker.value || `${run.id}` === picker.value)) {
      if (!curves.length) curves = await source.curves([run], all, {}, window);
    }
    if (!made.isConnected) return;
    const keys = curves.map(({ key }) => key);
    const notes = keys.length ? drawHeatMap(frame, curves, keys, window) : [];
    if (!keys.length) drawPlot(frame, [], {}, { rowsAt: () => [], stops: () => [] });
    const isThinned = curves.some(({ kept, logged }) => kept < logged);
    const run = isSeveral() && keys.length && runTag(curves[0].run);
    refill(legend, asNotes([run, plural(keys.length, "key"), ...notes, isThinned && "thinned"]));
    made.table = () => curvesTable(curves);
  }
  const made = card(id, title, draw, frame, element("div", { className: "axis-label" }, "step"), legend);
  made.tools.prepend(picker);
  return made;
}

// Up to `OVERLAID_KEYS` keys are overlaid at first, and more are a heat map. `view.flip` has the exceptions.
const isHeatMap = (title, patterns) => keysMatching(patterns).length > OVERLAID_KEYS !== view.flip.has(title);

function patternCard([section, title, patterns]) {
  async function overlaid() {
    const all = keysMatching(patterns);
    if (all.length <= OVERLAID_KEYS) return { keys: all, note: !all.length && "no key matches" };
    const highest = (await largestFirst(all, (key) => [key], "highest")).slice(0, OVERLAID_KEYS);
    return { keys: highest.sort(naturally), note: `the highest ${OVERLAID_KEYS} of ${plural(all.length, "key")}` };
  }
  const isHeat = isHeatMap(title, patterns);
  const made = isHeat ? heatMapCard(`heat ${title}`, title, patterns) : curveCard([section, title, []], overlaid);
  function flip() {
    const grid = made.parentElement;
    update(() => setMember(view.flip, title));
    [...grid.querySelectorAll(".flip")].find(({ value }) => value === title).focus();
  }
  made.tools.prepend(button({ className: "flip", value: title, onclick: flip }, isHeat ? "Overlay" : "Heat map"));
  if (!content.panels.some(([, name]) => name === title)) {
    const onchange = ({ target }) => update(() => setMember(view.panel, title, target.checked));
    const box = element("input", { type: "checkbox", checked: view.panel.has(title), onchange });
    made.tools.prepend(element("label", {}, box, "Keep"));
  }
  return made;
}

// The panels of the patterns that are kept, and of one that is being typed.
function patternPanels() {
  const typed = view.filter.trim();
  const isPattern = typed.includes("*") && keysMatching([typed]).length > 1;
  const patterns = [...new Set([...(isPattern ? [typed] : []), ...view.panel])];
  return patterns
    .filter((pattern) => !content.panels.some(([, title]) => title === pattern))
    .map((pattern) => ["Views", pattern, [pattern]]);
}

// A section is sorted when that is asked for, or its runs or keys change. New points move no card.
function panelGrid(body, panels, title) {
  const hasPattern = ([, , keys]) => keys.some((key) => !keyFacts.has(key));
  const fill = grid(
    (panel) => (hasPattern(panel) ? patternCard(panel) : curveCard(panel)),
    (panel) => JSON.stringify([panel, hasPattern(panel) && isHeatMap(panel[1], panel[2])]),
  );
  const order = Object.keys(ORDERS).find((name) => view.order.has(`${name} ${title}`)) ?? "name";
  function onchange({ target }) {
    for (const name in ORDERS) setMember(view.order, `${name} ${title}`, name === target.value && name !== "name");
    showMain();
  }
  const makeMenu = () => element("select", { className: "order", ariaLabel: `Order of ${title}`, onchange });
  const [menu, holder] = keep(body, [["menu", makeMenu], ["cards", () => element("div")]]);
  fillOptions(menu, Object.entries(ORDERS));
  Object.assign(menu, { value: order, hidden: panels.length < 4 });
  if (order === "name") holder.madeOf = null;
  if (order === "name") return fill(holder, panels, title);
  if (!isOutdated(holder, [order, panels, view.filter, [...view.flip], [...bundleOf.keys()].sort()])) return;
  const asked = holder.madeOf;
  largestFirst(panels, ([, , keys]) => keys, order).then(
    (sorted) => holder.madeOf === asked && fill(holder, sorted, title),
    () => (holder.madeOf = null),
  );
}
