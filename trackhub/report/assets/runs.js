// Which runs are listed, in what order, which of them are drawn, and in what groups and colours.

const PALETTE = [
  "#2f6fed",
  "#f0731d",
  "#17a673",
  "#dc3a55",
  "#8b5cf6",
  "#0fb0cf",
  "#c99a06",
  "#e561b8",
  "#7a8699",
  "#7fa81c",
];
const MODES = ["min", "max", "last"];
const ALL_AT_FIRST = 50; // Of more runs than this, only the best and the live ones are chosen at first.
const FEW = 10;
const MOST_DRAWN = 300;

let keyFacts = new Map();
let runsById = new Map();
let listed = []; // The runs that the filter lets through, in the table's order.
let chosen = new Set();
let bundles = []; // What gets a colour: each is one chosen run, or a group of them.
let bundleOf = new Map(); // By the id of a run that is drawn.

const colorAt = (slot) =>
  PALETTE[slot] ?? `hsl(${Math.round(slot * 137.5) % 360}, ${[75, 45][slot % 2]}%, ${[36, 52, 66][slot % 3]}%)`;
const isSeveral = () => content.runs.length > 1;
const isGrouped = () => Boolean(view.by) || content.differing.some((name) => view.over.has(name));
const drawnRuns = () => bundles.flatMap(({ members }) => members);
const numberIn = (text) => (text?.trim?.() ? Number(text) : typeof text === "number" ? text : NaN);
const briefly = (text) => (/^-?\d+\.\d{7,}(e[-+]?\d+)?$/.test(text) ? formatNumber(Number(text)) : text);
const runTag = (id) => [swatch(bundleOf.get(id)?.color), nameOf(runsById.get(id))];
const nameOf = (run) => (run.diverged.length ? `${run.short} (diverged)` : run.short);

function goalOf(key, mode, direction) {
  const place = content.metrics.findIndex(([name]) => name === key);
  if (place < 0 || !MODES.includes(mode)) return null;
  const sign = (mode === "last" ? (direction ?? content.metrics[place][1]) : mode) === "min" ? 1 : -1;
  const result = (run) => run.scores[place][MODES.indexOf(mode)];
  return { key, mode, sign, name: `${key}:${mode}`, result, value: (run) => result(run)[0] };
}

const namedGoal = (text) => goalOf(...(text.match(/^([^]*):(\w+)$/)?.slice(1) ?? []));

// The first one orders the runs.
function goals() {
  const usual = content.goals.map((goal) => goalOf(...goal));
  const picked = usual.find(({ name }) => name === view.metric) ?? namedGoal(view.metric);
  return [...new Set([picked, ...usual])].filter(Boolean);
}

// Numbers go by size and text by the alphabet. A missing value comes last whichever way it is sorted.
function byValue(read, sign) {
  return (oneRun, otherRun) => {
    const [one, other] = [read(oneRun) ?? null, read(otherRun) ?? null];
    if (one === null || other === null) return (one === null) - (other === null);
    const gap = numberIn(one) - numberIn(other);
    return sign * (Number.isNaN(gap) ? naturally(String(one), String(other)) : gap);
  };
}

const inTurn = (orders) => (one, other) => orders.reduce((found, order) => found || order(one, other), 0);

// As in ranking.py, those with no value come last, and before them those with a handicap.
function byGoals(valueOf, handicapOf) {
  const all = namedGoal(view.metric) ? goals().slice(0, 1) : goals();
  const lacksValue = (one) => Number(all.length > 0 && valueOf(one, all[0]) === null);
  const byGoal = (goal) => byValue((one) => valueOf(one, goal), goal.sign);
  return inTurn([byValue(lacksValue, 1), byValue(handicapOf, 1), ...all.map(byGoal)]);
}

function bestFirst(runs) {
  const isByDefault = Boolean(content.reason) && !view.metric;
  const order = byGoals(
    (run, goal) => goal.value(run),
    (run) => Number(isByDefault && run.diverged.length > 0),
  );
  return runs.toSorted(inTurn([order, byValue((run) => run.label, 1)]));
}

// Returns what gives the name of a run's group. Runs with the same `identity` belong together.
function grouping(among = listed) {
  if (!isGrouped()) return (run) => ({ identity: run.id, label: nameOf(run) });
  if (view.by) return (run) => ({ identity: run.group ?? run.id, label: run.group ?? run.short });
  const varies = (place) => among.some((run) => run.params[place] !== among[0].params[place]);
  const places = [...content.differing.keys()].filter(
    (place) => !view.over.has(content.differing[place]) && varies(place),
  );
  const ends = places.map((place) => content.differing[place].split(".").at(-1));
  const briefNames = new Set(ends).size === ends.length ? ends : places.map((place) => content.differing[place]);
  return (run) => {
    const values = places.map((place) => run.params[place]);
    const words = places.map((place, index) => `${briefNames[index]}=${briefly(values[index]) ?? "–"}`);
    const identity = JSON.stringify(values.map((text) => (/^-?\d+\.0$/.test(text) ? text.slice(0, -2) : text)));
    return { identity, label: words.join(", ") || "all" };
  };
}

function inBundles(runs) {
  const groupOf = grouping();
  const groups = [...Map.groupBy(runs, (run) => groupOf(run).identity).values()];
  const made = groups.map((members) => ({ label: groupOf(members[0]).label, members }));
  const [goal] = goals();
  if (!isGrouped() || !goal) return made;
  const isComplete = (run) => run.status === "finished" && !run.diverged.length && !run.tags.includes("pruned");
  const counts = runs.some(isComplete) ? isComplete : (run) => !run.diverged.length;
  const spreadFor = ({ members }, { value }) => spreadOf(members.filter(counts).map(value));
  const meanOf = (group, goal) => (spreadFor(group, goal).count ? spreadFor(group, goal).mean : null);
  for (const group of made) group.spread = spreadFor(group, goal);
  return made.sort(byGoals(meanOf, ({ members }) => members.filter((run) => run.diverged.length).length / members.length));
}

function chosenAmong(runs) {
  if (view.runs === "none") return runs.filter((run) => view.show.has(run.label));
  if (view.runs === "all" || runs.length <= ALL_AT_FIRST) return runs.filter((run) => !view.hide.has(run.label));
  const all = inBundles(bestFirst(runs));
  const live = all.filter(({ members }) => members.some((run) => run.status === "running"));
  return [...all.slice(0, FEW), ...live.slice(0, FEW)].flatMap(({ members }) => members);
}

// A run or a group keeps its colour as others come and go, unless a drawn one has it already.
function giveColors() {
  const [size, taken] = [Math.max(PALETTE.length, bundles.length), new Set()];
  const groupOf = grouping(content.runs);
  const identities = [...new Set(content.runs.map((run) => groupOf(run).identity))];
  const firstId = ({ members }) => extent(members.map(({ id }) => id))[0];
  for (const bundle of bundles.toSorted((one, other) => firstId(one) - firstId(other))) {
    let slot = (isGrouped() ? identities.indexOf(groupOf(bundle.members[0]).identity) : firstId(bundle)) % size;
    while (taken.has(slot)) slot = (slot + 1) % size;
    taken.add(slot);
    bundle.color = colorAt(slot);
  }
}

// Works all of the above out from the content and the view. `order` compares two rows of the table.
function arrangeRuns(order) {
  keyFacts = new Map(content.keys.map(([key, axis, direction]) => [key, { axis, direction }]));
  runsById = new Map(content.runs.map((run) => [run.id, run]));
  listed = bestFirst(content.runs.filter(runFilter(view.find).passes)).sort(order);
  chosen = new Set(isSeveral() ? chosenAmong(listed) : content.runs);
  let drawn = 0; // Groups are drawn whole or not at all, or their means would be wrong.
  bundles = inBundles(bestFirst([...chosen])).filter(
    ({ members }) => (drawn += members.length) - members.length < MOST_DRAWN,
  );
  bundleOf = new Map(bundles.flatMap((bundle) => bundle.members.map(({ id }) => [id, bundle])));
  giveColors();
}

function chooseOnly(runs, base = "none") {
  Object.assign(view, { runs: base, show: new Set(runs.map(({ label }) => label)), hide: new Set() });
}

// A run stands for its group, if there are groups.
function chooseOnlyLike(run) {
  const groupOf = grouping();
  chooseOnly(listed.filter((other) => groupOf(other).identity === groupOf(run).identity));
}

function choose(run, isChosen) {
  if (!view.runs && listed.length > ALL_AT_FIRST) chooseOnly([...chosen]);
  if (view.runs === "none") setMember(view.show, run.label, isChosen);
  else setMember(view.hide, run.label, !isChosen);
}
