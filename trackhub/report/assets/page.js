// Puts the page together, and keeps it in step with the view and with the server.

const POLL_MILLISECONDS = 600;
const SILENCE_MILLISECONDS = 4000;
const DETAILED_RUNS = 24; // As many as the server describes.
const controls = byId("controls").elements;
const chooser = byId("chooser").elements;
let details = null;
let isPressing = false;
let soughtRun = null;

const isPlaying = () => [...document.querySelectorAll("audio, video")].some((player) => !player.paused);

// Each of these returns what fills a section's body, and later brings it up to date.
const grid = (make, idOf) => (body, items, title) =>
  keepPaged(body, items, make, idOf, "grid", `${view.filter} in ${title}`);
const whole = (make, sources) => (body, items) =>
  keep(body, [[JSON.stringify(sources), () => element("div", {}, make(items))]]);

function section([title]) {
  const ontoggle = ({ target }) =>
    target.open === view.closed.has(title) && setMember(view.closed, title, !target.open);
  const [count, body] = [element("small"), element("div")];
  function update([, items, fill]) {
    count.textContent = items.length > 1 ? items.length.toLocaleString("en") : "";
    fill(body, items, title);
  }
  const heading = element("summary", {}, element("h2", {}, title), count);
  return element("details", { open: !view.closed.has(title), ontoggle, update }, heading, body);
}

function showSections(id, sections) {
  const filled = sections.filter(([, items]) => items.length);
  keepPaged(byId(id), filled, section, ([title]) => title, "", `${view.filter} in ${id}`);
}

function showMain() {
  const matches = matcher(view.filter.trim());
  const drawn = drawnRuns().map(({ id }) => [id, bundleOf.get(id).color, nameOf(runsById.get(id))]);
  const panels = [...patternPanels(), ...content.panels].filter(([, title, keys]) => [title, ...keys].some(matches));
  const groups = isGrouped() ? bundles : [];
  const ofGroups = groups.map(({ label, spread, members }) => [label, spread, troublesOf(members)]);
  showSections("groups", [["Groups", groups, whole(groupsTable, [drawn, ofGroups])]]);
  showSections(
    "panels",
    [...Map.groupBy(panels, ([name]) => name)].map((named) => [...named, panelGrid]),
  );

  const hasSweep = content.differing.length > 0 && goals().length > 0 && matches("params");
  const toggle = (run) => update(() => choose(run, !chosen.has(run)));
  showSections("sweep", [["Params against the metric", hasSweep ? [toggle] : [], whole(() => sweepCard(toggle), "")]]);

  if (details) showMedia(matches);
  const aboutOf = new Map((details?.about ?? []).map((one) => [one.run, one]));
  const about = drawnRuns()
    .flatMap(({ id }) => aboutOf.get(id) ?? [])
    .map((one) => ({
      ...one,
      facts: one.facts.filter(([name]) => matches(name)),
      attempts: matches("Attempts") ? one.attempts : [],
      summary: one.summary.filter(([key]) => matches(key)),
    }))
    .filter(({ facts, attempts, summary }) => facts.length || attempts.length || summary.length);
  const [differing, common] = paramsOfDrawn().map((params) => params.filter(([name]) => matches(name)));
  showSections("facts", [
    [isSeveral() ? "About the runs" : "About the run", about, grid(aboutCard, ({ run }) => run)],
    ["Params that differ", differing, whole(differingParams, [drawn, differing])],
    [isSeveral() ? "Params in common" : "Params", common, whole(sharedParams, common)],
  ]);
  const sought = byId(`about-${soughtRun}`);
  if (sought) {
    soughtRun = null;
    sought.closest("details").open = true;
    sought.focus();
  }
  const isEmpty = details && !document.querySelector("main details");
  const nothing = content.runs.length ? "Nothing has been logged yet." : "Waiting for a run to start.";
  refill(byId("empty"), isEmpty && (view.filter ? "No name matches the filter." : nothing));
}

// The page goes to a run's facts as soon as it has them. If they are not among those shown, it draws only that run.
function goToAbout(id) {
  update(() => (view.filter = controls.filter.value = ""));
  soughtRun = id;
  update(() => byId(`about-${id}`) || chooseOnly([runsById.get(id)]));
}

function showMedia(matches) {
  const kinds = [
    ["Images", details.images, imageCard],
    ["Histograms", details.histograms, histogramCard],
    ["Text", details.texts, textCard],
    ["Tables", details.tables, tableCard],
    ["Audio", details.audio, playerCard("audio", "audio")],
    ["Video", details.videos, playerCard("video", "videos")],
  ];
  const byKey = (series) => [...Map.groupBy(series, ({ key }) => key).values()].filter(([{ key }]) => matches(key));
  showSections(
    "media",
    kinds.map(([title, series, make]) => [title, byKey(series), grid(make, ([{ key }]) => key)]),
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

// They name their runs by number, and their files by an address with the token.
function forgetDetails() {
  details = null;
  for (const id of ["media", "facts"]) keep(byId(id), []);
}

function fillOptions(select, options) {
  if (isOutdated(select, options)) select.replaceChildren(...options.map(([value, text]) => new Option(text, value)));
}

function showChooser() {
  const [goal] = goals();
  byId("chooser").hidden = !isSeveral();
  fillOptions(chooser.metric, [...(goal ? [] : [["", "no metric"]]), ...content.metrics.map(([key]) => [key, key])]);
  [chooser.metric.value, chooser.mode.value, chooser.mode.hidden] = [goal?.key ?? "", goal?.mode ?? "last", !goal];
  byId("reason").textContent = goal && !view.metric && content.reason ? `Ranked by ${goal.name}, ${content.reason}` : "";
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
  byId("skip").onclick = () => document.querySelector(".frame")?.focus();
  const closeMenus = (inUse) =>
    document.querySelectorAll(".menu").forEach((menu) => (menu.open &&= menu.contains(inUse)));
  addEventListener("keydown", ({ key }) => key === "Escape" && closeMenus(null));
  addEventListener("pointerdown", ({ target }) => {
    isPressing = !target.closest("select, audio, video"); // An open list or a player swallows the release.
    closeMenus(target);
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
  for (let revision = 0; ; await pause(POLL_MILLISECONDS)) {
    if (document.hidden && revision) continue;
    const waiting = setTimeout(() => revision && showSilence(), SILENCE_MILLISECONDS);
    const state = await source.state(revision).catch(() => null);
    clearTimeout(waiting);
    byId("silence").hidden = true;
    if (!state) showSilence();
    else if (!isPressing || state.isRestart) {
      if (state.isRestart) forgetDetails();
      takeIn(state);
      revision = state.revision;
      redraw(state.isRestart ? undefined : [...unansweredCards]);
    }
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
  const isStale = isLive && content.staleAfter && Date.now() / 1000 > content.written + content.staleAfter;
  const state = isStale ? " · silent since: its job has probably been killed" : isLive ? " · updates itself" : "";
  byId("written").textContent = `trackhub report · ${formatDate(content.written)}${state}`;
  for (const one of isStale ? [...content.runs, ...content.about.flatMap(({ attempts }) => attempts)] : []) {
    if (one.status === "running") one.status = "silent";
  }
  details = await source.details();
  show();
  if (content.reload) scrollTo(0, Number(window.name.match(/^trackhub (\d+)$/)?.[1] ?? 0));
  if (isLive) reloadWhileLive();
}
