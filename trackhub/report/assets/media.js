// Cards of images, histograms, text, tables, audio and video, each with a slider over its steps.

// `show` gets each visible run's items at the slider's step, or at the last one before it. A step may have several.
// The card's `update` takes news of its series.
function steppedCard(kind, id, title, body, show) {
  const slider = element("input", { type: "range", ariaLabel: "Step" });
  const [label, note] = [element("span"), element("small")];
  let [series, steps, opened] = [[], [], new Map()];
  const pickedPlace = () => Math.max(0, indexAtOrBefore(steps, view.step.get(id)?.[0] ?? Infinity));
  let shownStep;

  function update(news) {
    if (news.length === series.length && news.every((one, place) => one === series[place])) return;
    series = news;
    steps = [...new Set(series.flatMap((one) => one.items.map((item) => item.step)))].sort((a, b) => a - b);
    Object.assign(slider, { max: steps.length - 1, value: pickedPlace(), hidden: steps.length < 2 });
    const kept = series.reduce((sum, one) => sum + one.items.length, 0);
    const logged = series.reduce((sum, one) => sum + one.logged, 0);
    note.textContent = kept < logged ? `${kept} of ${logged.toLocaleString("en")} fit in this page` : "";
    redraw([made]);
  }

  async function draw() {
    const [step, before, now] = [steps[pickedPlace()], opened, new Map()];
    async function open(one, item) {
      const name = `${one.run} ${item.id ?? one.items.indexOf(item)}`;
      if (!now.has(name)) now.set(name, before.get(name) ?? source.open(kind, one, item));
      return { name, item: await now.get(name) };
    }
    const wanted = series
      .filter(({ run }) => bundleOf.has(run))
      .sort((one, other) => bundles.indexOf(bundleOf.get(one.run)) - bundles.indexOf(bundleOf.get(other.run)))
      .flatMap((one) => {
        const reached = one.items.findLast((item) => item.step <= step)?.step;
        return one.items.filter((item) => item.step === reached).map((item) => [one, item]);
      });
    const all = wanted.map(async ([one, item]) => ({
      run: one.run,
      ...(await open(one, item)),
      first: kind === "histograms" && (await open(one, one.items[0])).item,
    }));
    const shown = (await Promise.all(all)).filter(({ run, item }) => item && bundleOf.has(run));
    [opened, shownStep] = [now, step];
    label.textContent = steps.length ? `step ${step.toLocaleString("en")}` : "";
    if (made.isConnected) show(shown, step);
  }
  slider.oninput = () => {
    // At the end, it follows a live run.
    if (slider.valueAsNumber === steps.length - 1) view.step.delete(id);
    else view.step.set(id, [steps[slider.valueAsNumber]]);
    saveView();
    redraw([made]);
  };
  const made = card(id, title, draw, body, element("div", { className: "legend" }, label, slider, note));
  // What is being read or played stays, whatever comes later.
  const hold = ({ target }) =>
    content.served && target.closest(".figures") && shownStep !== undefined && view.step.set(id, [shownStep]);
  for (const type of ["pointerdown", "focusin", "scroll", "play"]) made.addEventListener(type, hold, true);
  return Object.assign(made, { update });
}

function figureCard([{ key }], kind, contentOf) {
  const body = element("div", { className: `figures ${kind}` });
  return steppedCard(kind, `${kind} ${key}`, key, body, (shown, step) => {
    const figureOf = ({ name, item }) => [name, () => element("figure", {}, element("figcaption"), contentOf(item))];
    keep(body, shown.map(figureOf)).forEach((figure, place) => {
      const { run, item } = shown[place];
      refill(figure.firstChild, item.step !== step && `step ${item.step} `, isSeveral() && runTag(run));
    });
  });
}

// Shows a long list a part at a time. `fetchFrom(first)` gives a part as `part_of` in opening.py does.
function pager(noun, part, fetchFrom, show) {
  const turnTo = (first) => fetchFrom(first).then((next) => next && take(next), () => {});
  const onchange = () => turnTo(Math.max(0, Math.floor(from.valueAsNumber - 1) || 0));
  const from = element("input", { type: "number", min: 1, ariaLabel: `First ${noun}`, onchange });
  const rest = element("span");
  const size = part.rows.length;
  const turns = [
    button({ onclick: () => turnTo(Math.max(0, part.first - Math.max(size, part.rows.length))) }, "Previous"),
    button({ onclick: () => turnTo(part.first + part.rows.length) }, "Next"),
  ];
  function take(next) {
    part = next;
    from.value = Math.min(part.first + 1, part.total);
    rest.textContent = `to ${formatNumber(part.first + part.rows.length)} of ${plural(part.total, noun)}`;
    show(part.rows);
  }
  take(part);
  return element("div", { className: "pager" }, from, rest, turns);
}

function imageCard(series) {
  const onload = ({ target }) => target.classList.toggle("coarse", target.naturalWidth * 2 <= target.clientWidth);
  return figureCard(series, "images", ({ source, caption, file }) => [
    source ? element("img", { src: source, alt: series[0].key, onload }) : remark("This image's file is damaged."),
    caption && element("p", { className: "caption" }, caption),
    file && element("a", { className: "note", href: file, target: "_blank" }, "Full size"),
  ]);
}

function markdown(html) {
  const made = element("div", { className: "markdown", innerHTML: html });
  for (const link of made.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noreferrer" });
  return made;
}

function textCard(series) {
  return figureCard(series, "texts", ({ text, html, clipped }) => [
    html === undefined ? element("pre", {}, text) : markdown(html),
    clipped && remark("The middle of this long text is left out."),
  ]);
}

function tableCard(series) {
  // A column of sentences would otherwise shrink to a word a line.
  const cellOf = (text) => element("td", { className: text.length > 40 ? "wordy" : "" }, text);
  return figureCard(series, "tables", (item) => {
    const { columns, rows, size, rowsFrom } = item;
    const head = element("tr", {}, columns.map((title) => element("th", { title }, title)));
    const body = element("tbody");
    const sheet = element("div", { className: "sheet" }, element("table", {}, element("thead", {}, head), body));
    function show(rows) {
      refill(body, rows.map((texts) => element("tr", {}, texts.map(cellOf))));
      sheet.scrollTop = 0;
    }
    if (rowsFrom && rows.length < size[0]) return [pager("row", item, rowsFrom, show), sheet];
    show(rows);
    return [
      rows.length < size[0] && remark(`The first ${rows.length} of ${plural(size[0], "row")}.`),
      columns.length < size[1] && remark(`The first ${columns.length} of ${plural(size[1], "column")}.`),
      sheet,
    ];
  });
}

function playerCard(tag, kind) {
  const onerror = ({ target }) => target.replaceWith(remark("This file is damaged, or this browser cannot play it."));
  return (series) =>
    figureCard(series, kind, ({ file, source = file, type = source?.slice(5), problem }) => {
      if (problem) return remark(problem);
      if (type.startsWith("image/")) return element("img", { src: source, alt: series[0].key, onerror });
      return element(tag, { src: source, controls: true, preload: "metadata", ariaLabel: series[0].key, onerror });
    });
}

// Even bins come as their two outer edges.
function edgesOf({ edges, counts }) {
  if (edges.length > counts.length) return edges;
  const width = (edges[1] - edges[0]) / counts.length;
  return [...counts.map((_, index) => edges[0] + width * index), edges[1]];
}

// Densities, since bins differ in width between runs and steps.
function outline(item, line) {
  const [edges, total] = [edgesOf(item), item.counts.reduce((sum, count) => sum + count, 0)];
  const densities = item.counts.map((count, index) => count / total / (edges[index + 1] - edges[index]) || 0);
  return { x: [edges[0], ...edges], y: [0, ...densities, 0], line: { shape: "hv", ...line } };
}

function histogramCard(series) {
  const id = `histogram ${series[0].key}`;
  const [frame, legend] = [plotFrame(id, series[0].key), element("div", { className: "legend" })];
  return steppedCard("histograms", id, series[0].key, [frame, legend], (shown, step) => {
    const traces = shown.map(({ run, item }) => outline(item, { color: bundleOf.get(run).color, width: 1.5 }));
    const before = shown.length === 1 && shown[0].first !== shown[0].item && shown[0].first;
    if (shown.length === 1) traces[0].fill = "tozeroy";
    if (before) traces.unshift(outline(before, { color: MUTED, width: 1 }));
    const nonFinite = shown.reduce((sum, { item }) => sum + item.nonFinite, 0);
    const notes = ["density", before && [swatch(MUTED), `step ${before.step}`], nonFinite && `${nonFinite} not finite`];
    const stepOf = ({ step: own }) => own !== step && ` step ${own}`;
    if (isSeveral()) notes.push(...shown.map(({ run, item }) => [runTag(run), stepOf(item)]));
    refill(legend, asNotes(notes));
    const binsOf = ({ run, item }, edges = edgesOf(item)) =>
      item.counts.map((count, bin) => [runsById.get(run).label, item.step, edges[bin], edges[bin + 1], count]);
    frame.closest(".card").table = () => [["run", "step", "from", "to", "count"], ...shown.flatMap((one) => binsOf(one))];
    const rowsAt = (at) => [
      ["", "from", "to", "count"],
      ...shown.map(({ run, item }) => {
        const edges = edgesOf(item);
        const bin = Math.max(
          0,
          edges.slice(0, -1).findLastIndex((edge) => edge <= at),
        );
        return [runTag(run), ...[edges[bin], edges[bin + 1], item.counts[bin]].map(formatExactly)];
      }),
    ];
    const middles = (edges) => edges.slice(1).map((edge, bin) => (edges[bin] + edge) / 2);
    const stops = () => shown.flatMap(({ item }) => middles(edgesOf(item)));
    drawPlot(frame, traces, { yaxis: { rangemode: "tozero" } }, { rowsAt, stops });
  });
}
