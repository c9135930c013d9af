// Cards of images, histograms, text, tables, audio and video, each with a slider over its steps.

// `show` gets each visible run's items at the slider's step, or at the last one before it. A step may have several.
function steppedCard(id, series, body, show) {
  const steps = [...new Set(series.flatMap((one) => one.items.map((item) => item.step)))].sort((a, b) => a - b);
  const last = steps.length - 1;
  const [picked = Infinity] = view.step.get(id) ?? [];
  const value = Math.max(0, indexAtOrBefore(steps, picked));
  const slider = element("input", { type: "range", max: last, value, ariaLabel: "Step", hidden: last < 1 });
  const label = element("span");
  const kept = series.reduce((sum, one) => sum + one.items.length, 0);
  const logged = series.reduce((sum, one) => sum + one.logged, 0);
  const note = kept < logged && `${kept} of ${logged.toLocaleString("en")} fit in this page`;

  function draw() {
    const step = steps[slider.valueAsNumber];
    label.textContent = steps.length ? `step ${step.toLocaleString("en")}` : "";
    const shown = series
      .filter(({ run }) => bundleOf.has(run))
      .sort((one, other) => bundles.indexOf(bundleOf.get(one.run)) - bundles.indexOf(bundleOf.get(other.run)))
      .flatMap(({ run, items }) => {
        const reached = items.findLast((item) => item.step <= step)?.step;
        return items.filter((item) => item.step === reached).map((item) => ({ run, first: items[0], item }));
      });
    show(shown, step);
  }
  slider.oninput = () => {
    if (slider.valueAsNumber === last)
      view.step.delete(id); // At the end, it follows a live run.
    else view.step.set(id, [steps[slider.valueAsNumber]]);
    saveView();
    draw();
  };
  const footer = element("div", { className: "legend" }, label, slider, note && element("small", {}, note));
  return card(id, series[0].key, draw, body, footer);
}

function figureCard(series, kind, contentOf) {
  const body = element("div", { className: `figures ${kind}` });
  const figure = ({ run, item }, step) => {
    const caption = [item.step !== step && `step ${item.step} `, isSeveral() ? runTag(run) : []].flat();
    return element("figure", {}, element("figcaption", {}, caption), contentOf(item));
  };
  let drawn;
  return steppedCard(`${kind} ${series[0].key}`, series, body, (shown, step) => {
    const wanted = JSON.stringify([step, shown.map(({ run }) => [run, bundleOf.get(run).color])]);
    if (wanted !== drawn) body.replaceChildren(...shown.map((one) => figure(one, step))); // Else a player would stop.
    drawn = wanted;
  });
}

function imageCard(series) {
  const onload = ({ target }) => target.classList.toggle("coarse", target.naturalWidth * 2 <= target.clientWidth);
  return figureCard(series, "images", ({ source, caption }) => [
    source ? element("img", { src: source, alt: series[0].key, onload }) : remark("This image's file is damaged."),
    caption && element("p", { className: "caption" }, caption),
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
  const row = (tag, texts) =>
    element(
      "tr",
      {},
      texts.map((text) => element(tag, tag === "th" ? { title: text } : {}, text)),
    );
  return figureCard(series, "tables", ({ columns, rows, size: [allRows, allColumns] }) => {
    const body = element(
      "tbody",
      {},
      rows.map((texts) => row("td", texts)),
    );
    return [
      rows.length < allRows && remark(`The first ${rows.length} of ${plural(allRows, "row")}.`),
      columns.length < allColumns && remark(`The first ${columns.length} of ${plural(allColumns, "column")}.`),
      element("div", { className: "sheet" }, element("table", {}, element("thead", {}, row("th", columns)), body)),
    ];
  });
}

function playerCard(tag) {
  const onerror = ({ target }) => target.replaceWith(remark("This file is damaged, or this browser cannot play it."));
  return (series) =>
    figureCard(series, tag, ({ source, problem }) => {
      if (problem) return remark(problem);
      if (source.startsWith("data:image/")) return element("img", { src: source, alt: series[0].key, onerror });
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
  return steppedCard(id, series, [frame, legend], (shown, step) => {
    const traces = shown.map(({ run, item }) => outline(item, { color: bundleOf.get(run).color, width: 1.5 }));
    const before = shown.length === 1 && shown[0].first !== shown[0].item && shown[0].first;
    if (shown.length === 1) traces[0].fill = "tozeroy";
    if (before) traces.unshift(outline(before, { color: MUTED, width: 1 }));
    const nonFinite = shown.reduce((sum, { item }) => sum + item.nonFinite, 0);
    const notes = ["density", before && [swatch(MUTED), `step ${before.step}`], nonFinite && `${nonFinite} not finite`];
    const stepOf = ({ step: own }) => own !== step && ` step ${own}`;
    if (isSeveral()) notes.push(...shown.map(({ run, item }) => [runTag(run), stepOf(item)]));
    legend.replaceChildren(...notes.filter(Boolean).map((note) => element("span", { className: "note" }, note)));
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
