// The tables of runs, of groups and of params, and the facts about each run.

const PARAM_COLUMNS = 40;
const PARAM_RUNS = 30;

const cell = (tag, className, ...children) => element(tag, { className }, ...children);
const aside = (text, title = "") => element("small", { title }, text);
const paramText = (text, shown = text) => element("code", { title: text ?? "not set" }, shown ?? "–");
const startOf = (run) => (run.branched ?? run.starts[0]) || null; // A fork's time axis begins with its parent's.
const durationOf = (run) => startOf(run) && (run.end ?? content.written) - startOf(run);

function runToggle(run, onChange) {
  if (!isSeveral()) return run.label;
  const box = element("input", { type: "checkbox", name: `run ${run.id}`, checked: chosen.has(run) });
  box.style.color = bundleOf.get(run.id)?.color ?? MUTED;
  box.onchange = () => onChange(() => choose(run, box.checked));
  const onclick = () => onChange(() => chooseOnlyLike(run));
  const title = `Draw only ${isGrouped() ? "the group of " : ""}${run.label}`;
  return [
    element("label", { title: run.label }, box, element("span", {}, run.short)),
    button({ className: "only", name: `only ${run.id}`, title, onclick }),
  ];
}

function statusOf({ id, status, diverged, guessed, starts, branched, guests, lost, damaged }) {
  const resumes = starts.slice(1).filter((start) => start !== branched);
  const onclick = () => goToAbout(id);
  const title = `These end in NaN or an infinity: ${diverged.join(", ")}`;
  return [
    status === "failed"
      ? button({ className: "status failed", name: `error ${id}`, title: "Go to the error", onclick }, status)
      : element("span", { className: `status ${status}` }, status),
    diverged.length > 0 && element("span", { className: "status diverged", title }, "diverged"),
    guessed && aside("a guess", "The logger was never closed, and nothing showed how the run went."),
    resumes.length > 0 && aside(plural(resumes.length, "resume"), resumes.map(formatDate).join("\n")),
    branched !== null && aside("a fork"),
    guests > 0 && aside(plural(guests, "guest")),
    lost > 0 && aside(`${plural(lost, "point")} lost`),
    damaged > 0 && aside(`${plural(damaged, "damaged line")}`),
  ];
}

// A column has a `title`, `read` for sorting, the `sign` of its first order, and `show` if it shows more than that.
function goalColumn(goal) {
  const [best] = extent(content.runs.map((run) => (goal.value(run) ?? NaN) * goal.sign));
  function show(run) {
    const [value, step] = goal.result(run);
    if (value === null) return "–";
    const shown = element(
      isSeveral() && value * goal.sign === best ? "b" : "span",
      { title: value },
      formatNumber(value),
    );
    return [shown, step !== null && aside(`at ${step.toLocaleString("en")}`)];
  }
  return { id: goal.name, title: `${goal.mode} ${goal.key}`, read: goal.value, sign: goal.sign, show };
}

// Params that are text and differ in every run, such as paths, say the least, and so come last.
function paramColumns() {
  const columns = content.differing.map((name, place) => {
    const read = (run) => run.params[place];
    const values = new Set(content.runs.map(read));
    const isNoise =
      values.size === content.runs.length &&
      values.size > 2 &&
      [...values].every((text) => Number.isNaN(numberIn(text)));
    return {
      id: `param ${name}`,
      title: name,
      kind: "param",
      read,
      isNoise,
      show: (run) => paramText(read(run), briefly(read(run))),
    };
  });
  return columns.sort((one, other) => one.isNoise - other.isNoise);
}

function runColumns(onChange) {
  const labels = [
    { id: "project", title: "Project", read: (run) => run.project },
    { id: "group", title: "Group", read: (run) => run.group },
    { id: "tags", title: "Tags", read: (run) => run.tags.join(", ") || null },
  ];
  const shownBy = (read, format) => ({ read, sign: -1, show: (run) => (read(run) === null ? "–" : format(read(run))) });
  return [
    { id: "run", title: "Run", kind: "run", read: (run) => run.label, show: (run) => runToggle(run, onChange) },
    {
      id: "status",
      title: "Status",
      read: (run) => `${run.diverged.length ? "diverged " : ""}${run.status}`,
      show: statusOf,
    },
    ...goals().map(goalColumn),
    ...paramColumns().slice(0, PARAM_COLUMNS),
    ...labels.filter(({ read }) => content.runs.some((run) => read(run) !== read(content.runs[0]))),
    {
      id: "step",
      title: "Last step",
      ...shownBy(
        (run) => run.step,
        (step) => step.toLocaleString("en"),
      ),
    },
    { id: "duration", title: "Duration", ...shownBy(durationOf, formatDuration) },
    { id: "started", title: "Started", ...shownBy(startOf, formatDate) },
  ];
}

// The column that the table is sorted by, and its sign. `view.sort` is "+" or "-" and a column's id.
function sortOf(columns) {
  const picked = columns.find(({ id }) => id === view.sort.slice(1));
  if (picked) return [picked, view.sort[0] === "-" ? -1 : 1];
  const usual = columns.find(({ id }) => id === goals()[0]?.name) ?? columns[0];
  return [usual, usual.sign ?? 1];
}

function runsTable(columns, onChange) {
  const [sorted, sign] = sortOf(columns);
  function heading(column) {
    const nextSign = column === sorted ? -sign : (column.sign ?? 1);
    const onclick = () => onChange(() => (view.sort = `${nextSign < 0 ? "-" : "+"}${column.id}`));
    const ariaSort = column === sorted && isSeveral() ? (sign < 0 ? "descending" : "ascending") : null;
    const title = isSeveral() ? button({ name: `sort ${column.id}`, onclick }, column.title) : column.title;
    return element("th", { className: column.kind ?? "", title: column.title, ariaSort }, title);
  }
  const row = (run) =>
    element(
      "tr",
      {},
      columns.map(({ kind, read, show }) => cell("td", kind ?? "", (show ?? read)(run) ?? "–")),
    );
  const body = element("tbody");
  const table = element("table", {}, element("thead", {}, element("tr", {}, columns.map(heading))), body);
  return [table, paged(body, listed, row, 60, "runs")];
}

// How many of a group's runs may make its mean misleading, and why.
function troublesOf(members) {
  const count = (test) => members.filter(test).length;
  return {
    diverged: count((run) => run.diverged.length),
    unfinished: count((run) => run.status !== "finished"),
    pruned: count((run) => run.tags.includes("pruned")),
  };
}

// Says why averaging changed nothing, if it did not: often a param such as an output folder differs too.
function ungroupedRemark(groups) {
  if (view.by || groups.length < 2 || groups.some(({ members }) => members.length > 1)) return null;
  const differsInAll = (place) => new Set(groups.map(({ members }) => members[0].params[place])).size === groups.length;
  const names = content.differing.filter((name, place) => !view.over.has(name) && differsInAll(place));
  const advice = names.length ? ` These differ in every run, and may need ticking too: ${names.join(", ")}` : "";
  return remark(`Each group has only one run.${advice}`);
}

function groupsTable(groups) {
  const row = ({ label, color, members, spread }) => {
    const { diverged, unfinished, pruned } = troublesOf(members);
    const onclick = () => update(() => chooseOnlyLike(members[0]));
    const cells = [
      [swatch(color), label, button({ className: "only", title: `Draw only ${label}`, onclick })],
      [
        members.length,
        diverged > 0 && element("span", { className: "status diverged" }, `${diverged} diverged`),
        unfinished > 0 && aside(`${unfinished} unfinished`),
        pruned > 0 && aside(`${pruned} pruned`),
      ],
      spread?.count ? [formatNumber(spread.mean), spread.count < members.length && aside(`of ${spread.count}`)] : "–",
      spread?.count > 1 ? formatNumber(spread.deviation, 3) : "–",
    ];
    return element(
      "tr",
      { title: label },
      cells.map((parts) => cell("td", "", parts)),
    );
  };
  const titles = ["Group", "Chosen runs", `Mean of ${goals()[0]?.name ?? "no metric"}`, "Standard deviation"];
  const head = element(
    "thead",
    {},
    element(
      "tr",
      {},
      titles.map((title) => cell("th", "", title)),
    ),
  );
  const table = element("table", {}, head, element("tbody", {}, groups.map(row)));
  return [ungroupedRemark(groups), element("div", { className: "sheet groups" }, table)];
}

function attemptEntry({ status, started, step, error, traceback }) {
  return element(
    "li",
    {},
    element("span", { className: `status ${status}` }, status),
    step !== null && ` at step ${formatNumber(step)} `,
    started && aside(` began ${formatDate(started)}`),
    error && element("div", {}, error),
    traceback && element("pre", { tabIndex: 0 }, traceback),
  );
}

// It is read when it is opened, and so no new line moves it.
function consoleOf(run) {
  const [body, lines] = [element("div"), element("pre", { tabIndex: 0 })];
  const fetchFrom = (first) => source.console(run, first);
  function show(rows) {
    lines.textContent = rows.join("\n");
    lines.scrollTop = 0;
  }
  async function ontoggle({ target }) {
    const last = target.open && (await fetchFrom(null).catch(() => null));
    if (!last) return refill(body);
    refill(body, last.total ? [pager("line", last, fetchFrom, show), lines] : remark("No output was recorded."));
    lines.scrollTop = lines.scrollHeight;
  }
  return element("details", { className: "console", ontoggle }, element("summary", {}, "Console"), body);
}

function aboutCard({ run }) {
  const entry = ([name, text]) => element("div", {}, element("dt", {}, name), element("dd", {}, text));
  const [heading, ...parts] = [element("h3"), ...Array.from({ length: 4 }, () => element("div"))];
  function update({ facts, attempts, traceback, summary }) {
    const finals = element("dl", { className: "summary" });
    const finalOf = ([key, text]) => entry([key, formatNumber(Number(text))]);
    refill(heading, isSeveral() ? runTag(run) : runsById.get(run).label);
    const contents = [
      [facts, () => element("dl", { className: "facts" }, facts.map(entry))],
      [traceback, () => element("pre", { tabIndex: 0 }, traceback)],
      [attempts, () => [element("h4", {}, "Attempts"), element("ol", {}, attempts.map(attemptEntry))]],
      [summary, () => [element("h4", {}, "Summary"), finals, paged(finals, summary, finalOf, 12, `summary ${run}`)]],
    ];
    contents.forEach(([sources, make], place) => {
      if (isOutdated(parts[place], sources)) refill(parts[place], sources?.length && make());
    });
  }
  const properties = { className: "sheet about", id: `about-${run}`, tabIndex: -1, update };
  return element("article", properties, heading, parts, content.served && consoleOf(run));
}

// Returns the params that differ between the drawn runs, and those that they share, each as a name and its values.
function paramsOfDrawn() {
  const runs = drawnRuns();
  const rows = content.differing.map((name, place) => [name, runs.map((run) => run.params[place])]);
  const differs = ([, values]) => values.some((value) => value !== values[0]);
  const shared = rows.filter((row) => !differs(row)).map(([name, [value]]) => [name, value ?? null]);
  const common = [...content.common, ...shared.filter(([, value]) => value !== null)];
  return [rows.filter(differs), common.sort(([one], [other]) => naturally(one, other))];
}

function differingParams(params) {
  const runs = drawnRuns();
  const row = ([name, values]) =>
    element(
      "tr",
      {},
      cell("td", "", name),
      values.slice(0, PARAM_RUNS).map((value) => cell("td", "", paramText(value))),
    );
  const head = element(
    "tr",
    {},
    element("th"),
    runs.slice(0, PARAM_RUNS).map(({ id }) => cell("th", "", runTag(id))),
  );
  const body = element("tbody");
  const table = element("table", {}, element("thead", {}, head), body);
  const note = runs.length > PARAM_RUNS && remark(`The best ${PARAM_RUNS} of the ${runs.length} runs that are drawn.`);
  return [element("div", { className: "sheet params" }, table), paged(body, params, row, 50), note];
}

function sharedParams(params) {
  const list = element("dl", { className: "sheet" });
  const entry = ([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, paramText(value)));
  return [list, paged(list, params, entry, 90)];
}
