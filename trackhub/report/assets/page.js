// Puts the page together, and keeps it in step with the view and with the server.

const POLL_MILLISECONDS = 600;
const SILENCE_MILLISECONDS = 4000;
const DETAILED_RUNS = 24; // As many as the server describes.
const controls = byId("controls").elements;
const chooser = byId("chooser").elements;
let details = null;
let isPressing = false;

const isPlaying = () => [...document.querySelectorAll("audio, video")].some((player) => !player.paused);

function grid(make) {
  return (items, title) => {
    const holder = element("div", { className: "grid" });
    return [holder, paged(holder, items, make, 12, `${view.filter} in ${title}`)];
  };
}

function section([title, items, fill]) {
  const count = items.length > 1 && element("small", {}, items.length.toLocaleString("en"));
  const ontoggle = ({ target }) =>
    target.open === view.closed.has(title) && setMember(view.closed, title, !target.open);
  const heading = element("summary", {}, element("h2", {}, title), count);
  return element("details", { open: !view.closed.has(title), ontoggle }, heading, fill(items, title));
}

// Makes a part of the page again, if what it is made of has changed.
function showSections(id, sources, sections) {
  const [part, holder] = [byId(id), element("div")];
  if (!isOutdated(part, [view.filter, sources])) return;
  forgetCards(part);
  const filled = sections.filter(([, items]) => items.length);
  part.replaceChildren(holder, paged(holder, filled, section, 12, `${view.filter} in ${id}`));
}

function showMain() {
  const matches = matcher(view.filter.trim());
  const drawn = drawnRuns().map(({ id }) => [id, bundleOf.get(id).color, nameOf(runsById.get(id))]);
  const panels = content.panels.filter(([, title, keys]) => matches(title) || keys.some(matches));
  const groups = isGrouped() ? bundles : [];
  showSections(
    "groups",
    [drawn, groups.map(({ label, spread, members }) => [label, spread, troublesOf(members)])],
    [["Groups", groups, groupsTable]],
  );
  showSections(
    "panels",
    panels,
    [...Map.groupBy(panels, ([name]) => name)].map((named) => [...named, grid(curveCard)]),
  );

  const hasSweep = content.differing.length > 0 && goals().length > 0 && matches("params");
  const toggle = (run) => update(() => choose(run, !chosen.has(run)));
  showSections("sweep", hasSweep, [["Params against the metric", hasSweep ? [toggle] : [], () => sweepCard(toggle)]]);

  if (details && !(content.served && isPlaying())) showMedia(matches);
  const aboutOf = new Map((details?.about ?? []).map((one) => [one.run, one]));
  const about = drawnRuns()
    .flatMap(({ id }) => aboutOf.get(id) ?? [])
    .map((one) => ({
      ...one,
      facts: one.facts.filter(([name]) => matches(name)),
      summary: one.summary.filter(([key]) => matches(key)),
    }))
    .filter(({ facts, summary }) => facts.length || summary.length);
  const [differing, common] = paramsOfDrawn().map((params) => params.filter(([name]) => matches(name)));
  showSections(
    "facts",
    [drawn, about, differing, common],
    [
      [isSeveral() ? "About the runs" : "About the run", about, grid(aboutCard)],
      ["Params that differ", differing, differingParams],
      [isSeveral() ? "Params in common" : "Params", common, sharedParams],
    ],
  );
  const isEmpty = details && !document.querySelector("main details");
  const nothing = content.runs.length ? "Nothing has been logged yet." : "Waiting for a run to start.";
  refill(byId("empty"), isEmpty && (view.filter ? "No name matches the filter." : nothing));
}

function showMedia(matches) {
  const kinds = [
    ["Images", details.images, imageCard],
    ["Histograms", details.histograms, histogramCard],
    ["Text", details.texts, textCard],
    ["Tables", details.tables, tableCard],
    ["Audio", details.audio, playerCard("audio")],
    ["Video", details.videos, playerCard("video")],
  ];
  const byKey = (series) => [...Map.groupBy(series, ({ key }) => key).values()].filter(([{ key }]) => matches(key));
  const outline = kinds.map(([, series]) =>
    series.map(({ key, run, logged, items }) => [key, run, logged, items]),
  );
  showSections(
    "media",
    outline,
    kinds.map(([title, series, make]) => [title, byKey(series), grid(make)]),
  );
}

let isLoadingDetails = false;
async function loadDetails() {
  if (isLoadingDetails) return;
  const wanted = () =>
    drawnRuns()
      .slice(0, DETAILED_RUNS)
      .sort((one, other) => one.id - other.id);
  isLoadingDetails = true;
  const loaded = await source.details(wanted()).catch(() => details);
  isLoadingDetails = false;
  if (loaded === details) return;
  details = loaded;
  showMain();
}

function fillOptions(select, options) {
  if (isOutdated(select, options)) select.replaceChildren(...options.map(([value, text]) => new Option(text, value)));
}

function showChooser() {
  const [goal] = goals();
  byId("chooser").hidden = !isSeveral();
  fillOptions(chooser.metric, [...(goal ? [] : [["", "no metric"]]), ...content.metrics.map(([key]) => [key, key])]);
  [chooser.metric.value, chooser.mode.value, chooser.mode.hidden] = [goal?.key ?? "", goal?.mode ?? "last", !goal];
  chooser.metric.title = view.metric ? "" : content.reason;
  const box = (name, value, checked, text) =>
    element("label", {}, element("input", { type: "checkbox", name, value, checked }), text);
  const hasGroups = content.runs.some((run) => run.group);
  if (isOutdated(byId("grouping"), [hasGroups, content.differing])) {
    const params = content.differing.map((name) => box("over", name, view.over.has(name), name));
    refill(byId("grouping"), params, hasGroups && box("by", "group", Boolean(view.by), "all runs of a group label"));
  }
  byId("grouping").parentElement.hidden = !hasGroups && !content.differing.length;
  byId("grouped").textContent = view.by
    ? "each group"
    : content.differing.filter((name) => view.over.has(name)).join(", ") || "nothing";
  const { unknown } = runFilter(view.find);
  const notes = [
    `${chosen.size.toLocaleString("en")} of ${plural(listed.length, "run")} chosen`,
    listed.length < content.runs.length && `${(content.runs.length - listed.length).toLocaleString("en")} filtered out`,
    bundleOf.size < chosen.size && `the best ${bundleOf.size} are drawn`,
    content.served && bundleOf.size > DETAILED_RUNS && `media are of the best ${DETAILED_RUNS}`,
    content.differing.length > PARAM_COLUMNS &&
      `${content.differing.length - PARAM_COLUMNS} more params differ: see below`,
    !listed.length && unknown.length && `no one param or metric is called ${unknown.join(" or ")}`,
  ];
  byId("count").textContent = notes.filter(Boolean).join(" · ");
}

function showControls() {
  const choice = axisChoice();
  const keys = content.keys
    .map(([key]) => key)
    .filter((key) => !isSystemKey(key))
    .sort(naturally);
  fillOptions(controls.along, [["", "Other key…"], ...keys.map((key) => [KEY_AXIS + key, key])]);
  controls.along.value = choice.startsWith(KEY_AXIS) ? choice : "";
  for (const radio of controls.axis) radio.checked = radio.value === choice;
  byId("own-axis").hidden = !hasOwnAxes();
  controls.smoothing.value = smoothing();
  controls.scale.value = view.scale || "linear";
}

function show() {
  const columns = runColumns(update);
  const [column, sign] = sortOf(columns);
  arrangeRuns(view.sort || !goals().length ? byValue(column.read, sign) : () => 0);
  document.querySelector("h1").textContent = content.title;
  if (content.served) document.title = `${content.title} · trackhub`;
  byId("runs").hidden = !content.runs.length;
  refill(byId("runs"), runsTable(columns, update));
  showChooser();
  showControls();
  showMain();
  loadDetails();
}

function update(change) {
  change();
  saveView();
  stopAllReading();
  show();
  redraw();
}

// What each control does to the view, by the control's name.
const CHANGES = {
  metric({ value }) {
    const [, direction] = content.metrics.find(([key]) => key === value) ?? [];
    Object.assign(view, { metric: `${value}:${direction ?? "last"}`, sort: "" });
  },
  mode: ({ value }) => Object.assign(view, { metric: `${chooser.metric.value}:${value}`, sort: "" }),
  over: ({ value, checked }) => setMember(view.over, value, checked),
  by: ({ value, checked }) => (view.by = checked ? value : ""),
  axis: ({ value }) => Object.assign(view, { axis: value, zoom: new Map() }),
  along: (control) => CHANGES.axis(control),
  scale({ value }) {
    view.scale = value;
    for (const [id, zoom] of view.zoom) view.zoom.set(id, zoom.slice(0, 2));
  },
};

function listen() {
  for (const form of document.forms) {
    form.onsubmit = (event) => event.preventDefault();
    form.oninput = ({ target }) =>
      update(() => (CHANGES[target.name] ?? (({ name, value }) => (view[name] = value)))(target));
  }
  chooser.all.onclick = () => update(() => chooseOnly([], "all"));
  chooser.none.onclick = () => update(() => chooseOnly([]));
  [chooser.find.value, controls.filter.value] = [view.find, view.filter];
  const menu = byId("grouping").parentElement;
  menu.addEventListener("keydown", ({ key }) => key === "Escape" && (menu.open = false));
  addEventListener("pointerdown", ({ target }) => {
    isPressing = !target.closest("select"); // An open list swallows the release.
    menu.open &&= menu.contains(target);
  });
  for (const type of ["pointerup", "pointercancel", "blur"]) addEventListener(type, () => (isPressing = false));
  let width = byId("controls").clientWidth;
  new ResizeObserver(([{ target }]) => width !== (width = target.clientWidth) && redraw()).observe(byId("controls"));
}

const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

function takeIn({ written, ids, changed, layout, unread, problems }) {
  const [pointsBefore, titleBefore] = [drawnRuns().map((run) => [run.id, run.points]), content.title];
  const rows = new Map([...runsById, ...changed.map((run) => [run.id, run])]);
  const hasNews = layout || changed.length || ids.length !== runsById.size;
  Object.assign(content, { written, runs: ids.map((id) => rows.get(id)) }, layout);
  byId("written").textContent = unread ? `live · reading ${plural(unread, "more run")}` : "live";
  const leftOut = [...problems.slice(0, 3), problems.length > 3 && `and ${problems.length - 3} more`];
  refill(byId("problems"), leftOut.filter(Boolean).map(remark));
  if (!hasNews) return loadDetails();
  show();
  const isSame =
    `${pointsBefore}` === `${drawnRuns().map((run) => [run.id, run.points])}` && titleBefore === content.title;
  redraw(isSame ? byId("sweep").querySelectorAll(".card") : undefined);
}

function showSilence() {
  byId("silence").hidden = false;
  byId("written").textContent = `last heard from ${formatDate(content.written ?? Date.now() / 1000)}`;
}

// Nothing is replaced under a pressed pointer, and a hidden tab asks for nothing.
async function followServer() {
  for (let revision = 0, wasLost = false; ; await pause(POLL_MILLISECONDS)) {
    if (document.hidden && revision) continue;
    const waiting = setTimeout(() => revision && showSilence(), SILENCE_MILLISECONDS);
    const state = await source.state(revision).catch(() => null);
    clearTimeout(waiting);
    byId("silence").hidden = true;
    if (!state) showSilence();
    else if (!isPressing) {
      takeIn(state);
      revision = state.revision;
    }
    if (state && wasLost) redraw();
    wasLost = !state;
  }
}

// A file cannot be fetched, so the page reloads, but not under the hands of someone who is using it.
async function reloadWhileLive() {
  let lastUse = 0;
  for (const type of ["pointermove", "pointerdown", "keydown", "wheel"]) {
    addEventListener(type, () => (lastUse = Date.now()), { passive: true });
  }
  history.scrollRestoration = "manual"; // The browser's own comes before the cards are there.
  await pause(content.reload * 1000);
  while (document.hidden || isPressing || isPlaying() || Date.now() < lastUse + 2000) await pause(500);
  window.name = `trackhub ${Math.round(scrollY)}`;
  location.reload();
}

document.head.append(element("script", {}, await inflate(embedded("plotly")).text()));
listen();
if (content.served) {
  followServer();
} else {
  const isLive = content.reload && content.runs.some((run) => run.status === "running");
  byId("written").textContent = `trackhub report · ${formatDate(content.written)}${isLive ? " · updates itself" : ""}`;
  details = await source.details();
  show();
  if (content.reload) scrollTo(0, Number(window.name.match(/^trackhub (\d+)$/)?.[1] ?? 0));
  if (isLive) reloadWhileLive();
}
