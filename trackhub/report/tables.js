// The table of runs, the facts about each, and the table of params.

const PARAM_COLUMNS = 6;

const cell = (tag, className, ...children) => element(tag, { className }, ...children);
const aside = (text, title = "") => element("small", { title }, text);
const paramText = (text, shown = text) => element("code", { title: text ?? "not set" }, shown ?? "–");
const briefly = (text) => (/^-?\d+\.\d{7,}(e[-+]?\d+)?$/.test(text) ? formatNumber(Number(text)) : text);

function runToggle(number, onChange) {
  const box = element("input", { type: "checkbox", checked: !hiddenRuns.has(number) });
  box.style.color = colorOf(number);
  box.onchange = () => {
    hiddenRuns[box.checked ? "delete" : "add"](number);
    onChange();
  };
  return element("label", { title: runs[number].label }, box, element("span", {}, runs[number].label));
}

function statusOf({ status, guessed, starts, lost, damaged }) {
  const resumes = starts.slice(1);
  return [
    element("span", { className: `status ${status}` }, status),
    guessed && aside("a guess", "The logger was never closed, and nothing showed how the run went."),
    resumes.length > 0 && aside(plural(resumes.length, "resume"), resumes.map(formatDate).join("\n")),
    lost > 0 && aside(`${plural(lost, "point")} lost`),
    damaged > 0 && aside(`${plural(damaged, "damaged line")}`),
  ];
}

function bestOf({ value, step, mode }, place) {
  if (value === null) return "–";
  const rivals = runs.map((run) => run.best[place].value).filter((rival) => rival !== null);
  const leads = rivals.length > 1 && value === Math[mode](...rivals);
  return [element(leads ? "b" : "span", {}, formatNumber(value)), aside(`at ${step.toLocaleString("en")}`)];
}

function runsTable(onChange) {
  const params = content.params.filter((param) => param.differs).slice(0, PARAM_COLUMNS);
  const headings = [
    ["Run", "Status"].map((name) => cell("th", "", name)),
    runs[0].best.map(({ key, mode }) => cell("th", "", `${mode} ${key}`)),
    params.map(({ name }) => cell("th", "param", name)),
    ["Last step", "Duration", "Started"].map((name) => cell("th", "", name)),
  ];
  const rows = runs.map((run, number) =>
    element(
      "tr",
      {},
      cell("td", "run", runs.length > 1 ? runToggle(number, onChange) : run.label),
      cell("td", "", statusOf(run)),
      run.best.map((best, place) => cell("td", "", bestOf(best, place))),
      params.map(({ values }) => cell("td", "param", paramText(values[number], briefly(values[number])))),
      cell("td", "", run.step?.toLocaleString("en") ?? "–"),
      cell("td", "", run.starts[0] ? formatDuration((run.end ?? content.written) - run.starts[0]) : "–"),
      cell("td", "", run.starts[0] ? formatDate(run.starts[0]) : "–"),
    ),
  );
  return element("table", {}, element("thead", {}, element("tr", {}, ...headings)), element("tbody", {}, rows));
}

function aboutCard({ number, facts, summary }) {
  const entry = ([name, text]) => element("div", {}, element("dt", {}, name), element("dd", {}, text));
  const finals = element("dl", { className: "summary" });
  const more = paged(finals, summary, ([key, text]) => entry([key, formatNumber(Number(text))]), 12);
  return element(
    "article",
    { className: "sheet about" },
    element("h3", {}, runs.length > 1 ? runTag(number) : runs[number].label),
    facts.length > 0 && element("dl", { className: "facts" }, facts.map(entry)),
    summary.length > 0 && [element("h4", {}, "Summary"), finals, more],
  );
}

function differingParams(params) {
  const row = ({ name, values }) =>
    element("tr", {}, cell("td", "", name), values.map((value) => cell("td", "", paramText(value))));
  const head = element("tr", {}, element("th"), runs.map((_, number) => cell("th", "", runTag(number))));
  const body = element("tbody");
  const table = element("table", {}, element("thead", {}, head), body);
  return [element("div", { className: "sheet params" }, table), paged(body, params, row, 50)];
}

function sharedParams(params) {
  const list = element("dl", { className: "sheet" });
  const entry = ({ name, values }) =>
    element("div", {}, element("dt", {}, name), element("dd", {}, paramText(values[0])));
  return [list, paged(list, params, entry, 90)];
}
