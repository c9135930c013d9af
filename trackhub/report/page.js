// Puts the page together. The controls' state lives in the address, so that it survives reloading a live report.

const SETTINGS = ["filter", "smoothing", "axis", "scale"];

function saveSettings() {
  const settings = new URLSearchParams(SETTINGS.map((name) => [name, controls[name].value]));
  for (const number of hiddenRuns) settings.append("hide", runs[number].label);
  try {
    history.replaceState(null, "", `#${settings}`);
  } catch {
    // Sandboxed frames refuse, as does Safari when a slider is dragged for long.
  }
}

function loadSettings() {
  if (runs.length > 1) controls.smoothing.value = 0.3; // Unsmoothed, one noisy run covers the next.
  if (content.axes.some(Boolean)) {
    document.getElementById("own-axis").hidden = false;
    controls.axis.value = "own";
  }
  const settings = new URLSearchParams(location.hash.slice(1));
  for (const name of SETTINGS) controls[name].value = settings.get(name) ?? controls[name].value;
  for (const [number, { label }] of runs.entries()) {
    if (runs.length > 1 && settings.getAll("hide").includes(label)) hiddenRuns.add(number);
  }
}

function matcher(text) {
  const holdsText = (name) => name.toLowerCase().includes(text.toLowerCase());
  try {
    const pattern = new RegExp(text, "i");
    return (name) => holdsText(name) || pattern.test(name);
  } catch {
    return holdsText;
  }
}

function grid(make) {
  return (items) => {
    const holder = element("div", { className: "grid" });
    return [holder, paged(holder, items, make, 12)];
  };
}

function section([title, items, fill]) {
  const count = element("small", {}, items.length.toLocaleString("en"));
  return element("details", { open: true }, element("summary", {}, element("h2", {}, title), count), fill(items));
}

function showSections() {
  const matches = matcher(controls.filter.value.trim());
  const panels = content.panels.filter(([, title, keys]) => matches(title) || keys.some(matches));
  const curves = [...Map.groupBy(panels, ([name]) => name)].map(([name, group]) => [name, group, grid(curveCard)]);
  const byKey = (series) => [...Map.groupBy(series, ({ key }) => key).values()].filter(([{ key }]) => matches(key));
  const params = content.params.filter(({ name }) => matches(name));
  const about = runs
    .map(({ facts, summary }, number) => ({
      number,
      facts: facts.filter(([name]) => matches(name)),
      summary: summary.filter(([key]) => matches(key)),
    }))
    .filter(({ facts, summary }) => facts.length || summary.length);
  const others = [
    ["Images", byKey(content.images), grid(imageCard)],
    ["Histograms", byKey(content.histograms), grid(histogramCard)],
    ["Text", byKey(content.texts), grid(textCard)],
    ["Tables", byKey(content.tables), grid(tableCard)],
    ["Audio", byKey(content.audio), grid(playerCard("audio"))],
    ["Video", byKey(content.videos), grid(playerCard("video"))],
    [runs.length > 1 ? "About the runs" : "About the run", about, grid(aboutCard)],
    ["Params that differ", params.filter((param) => param.differs), differingParams],
    [runs.length > 1 ? "Params in common" : "Params", params.filter((param) => !param.differs), sharedParams],
  ].filter(([, items]) => items.length);
  forgetCards();
  const holder = element("div");
  const main = document.querySelector("main");
  main.replaceChildren(holder, paged(holder, curves, section, 12), ...others.map(section));
  if (!curves.length && !others.length) {
    main.append(remark(controls.filter.value ? "No name matches the filter." : "Nothing has been logged yet."));
  }
}

function update(show = redraw) {
  saveSettings();
  tooltip.hidden = true;
  show();
}

loadSettings();
document.getElementById("written").textContent = `trackhub report · ${formatDate(content.written)}`;
document.getElementById("runs").append(runsTable(update));
document.head.append(element("script", {}, await (await inflate("plotly")).text()));
await unpackCurves();
showSections();
const form = document.getElementById("controls");
form.onsubmit = (event) => event.preventDefault();
form.oninput = ({ target }) => update(target === controls.filter ? showSections : redraw);
new ResizeObserver(() => redraw()).observe(form);
