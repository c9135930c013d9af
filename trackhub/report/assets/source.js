// Where the points and the media come from: this file, or the server. The rest of the page cannot tell.
//
// `curves(runs, keys, axis, window)` gives the curves that exist. `axis` has `byTime`, or a `key` to plot against, in
// which case each curve has only the points that have `positions` on it. `details(runs)` gives media and facts, and
// `open(kind, series, item)` the content of one of their items. `extremes(runs)` is as in live.py.

const HEADER = ["run", "key", "isPlaced", "last", "span", "unplaced", "logged", "kept"];
const ROWS = ["steps", "times", "values", "means", "counts", "positions", "stretches"];
const MAX_STEP_RATIO = 3;
const DETAILS_MILLISECONDS = 3000;
const LONGEST_ANSWER_MILLISECONDS = 120_000;
const KEYS_AT_ONCE = 200; // This bounds an address's length, and what the server holds for one answer.

class NoAnswer extends Error {}

const inflate = (stream) => new Response(stream.pipeThrough(new DecompressionStream("deflate")));

function embedded(id) {
  const text = atob(byId(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new Blob([bytes]).stream();
}

// Undoes `pack` in curves.py.
async function unpackCurves(stream, keys) {
  const planes = new Uint8Array(await inflate(stream).arrayBuffer());
  const numbers = new Float64Array(planes.length / 8);
  const bytes = new Uint8Array(numbers.buffer);
  for (let plane = 0, from = 0; plane < 8; plane++) {
    for (let to = plane; to < bytes.length; to += 8) bytes[to] = planes[from++];
  }
  let offset = 1 + numbers[0] * HEADER.length;
  const rowLength = (numbers.length - offset) / ROWS.length;
  return Array.from({ length: numbers[0] }, (_, index) => {
    const curve = Object.fromEntries(HEADER.map((name, place) => [name, numbers[1 + index * HEADER.length + place]]));
    ROWS.forEach((name, row) => (curve[name] = numbers.subarray(offset + row * rowLength).subarray(0, curve.kept)));
    offset += curve.kept;
    return { ...curve, key: keys[curve.key] };
  });
}

// A stretch is a run of points, in the order of their logging, whose steps do not fall. This gives each one's indices.
const stretchesOf = ({ stretches }) => Map.groupBy(stretches.keys(), (index) => stretches[index]);
const repeatsSteps = ({ steps }) => steps.some((step, index) => step <= steps[index - 1]);

// The index of the last of some rising numbers that is at most `value`, or -1.
function indexAtOrBefore(numbers, value) {
  let [low, high] = [0, numbers.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (numbers[middle] <= value) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}

// The value at `at` on the straight lines between some points, or NaN outside them.
function interpolate(xs, ys, at) {
  const before = indexAtOrBefore(xs, at);
  if (xs[before] === at) return ys[before];
  return ys[before] + ((ys[before + 1] - ys[before]) * (at - xs[before])) / (xs[before + 1] - xs[before]);
}

// Gives each point the axis's value at its step, by the rules of axes.py. A thinned axis has to be interpolated.
function placeOn(axis, curve) {
  const isEstimate = axis?.kept < axis?.logged;
  const stepByThen = axis?.steps.findLast((_, index) => axis.times[index] < curve.times.at(-1));
  const isFarAhead = Math.floor(stepByThen / MAX_STEP_RATIO) > Math.max(curve.steps.at(-1), 0);
  const needsTimes = axis && (repeatsSteps(axis) || repeatsSteps(curve) || isFarAhead);
  const isAlike = axis?.kept === curve.kept && !isEstimate && axis.steps.every((step, at) => step === curve.steps[at]);
  const positions = curve.steps.map((step, index) => {
    if (!axis) return NaN;
    if (isAlike) return axis.values[index];
    if (isEstimate && !needsTimes) return interpolate(axis.steps, axis.values, step);
    const near = needsTimes ? indexAtOrBefore(axis.times, curve.times[index]) : indexAtOrBefore(axis.steps, step);
    return axis.values[[near, near + 1].find((place) => axis.steps[place] === step)] ?? NaN;
  });
  const placed = (row) => row.filter((_, index) => Number.isFinite(positions[index]));
  const rows = Object.fromEntries(ROWS.map((name) => [name, placed(name === "positions" ? positions : curve[name])]));
  const unplaced = curve.kept - rows.steps.length;
  return { ...curve, ...rows, isEstimate, unplaced, logged: curve.logged - unplaced, kept: rows.steps.length };
}

function extremesOf({ key, steps, values, last }) {
  const [lowest, highest] = extent(values);
  return [key, lowest, highest, steps[values.indexOf(lowest)] < steps[values.indexOf(highest)], last];
}

async function fileSource() {
  const all = await unpackCurves(
    embedded("curves"),
    content.keys.map(([key]) => key),
  );
  const byName = new Map(all.map((curve) => [`${curve.run} ${curve.isPlaced} ${curve.key}`, curve]));
  function find({ id }, key, axis) {
    const whole = byName.get(`${id} 0 ${key}`);
    if (!whole || axis.key === undefined) return whole;
    const isOwn = axis.key === keyFacts.get(key).axis;
    return isOwn ? byName.get(`${id} 1 ${key}`) : placeOn(byName.get(`${id} 0 ${axis.key}`), whole);
  }
  return {
    curves: async (runs, keys, axis) => keys.flatMap((key) => runs.map((run) => find(run, key, axis))).filter(Boolean),
    extremes: async (runs) =>
      all.filter(({ run, isPlaced }) => !isPlaced && runs.includes(runsById.get(run))).map(extremesOf),
    details: async () => content,
    open: async (kind, series, item) => item,
  };
}

// As in access.py.
async function tokenFor(salt) {
  const method = { name: "HMAC", hash: "SHA-256" };
  const key = await crypto.subtle.importKey("raw", new Uint8Array(content.key), method, false, ["sign"]);
  const signature = new Uint8Array(await crypto.subtle.sign(method, key, new TextEncoder().encode(salt)));
  return Array.from(signature.slice(0, 16), (byte) => byte.toString(16).padStart(2, "0")).join("");
}

function serverSource() {
  byId("content").remove(); // It has the key, which no style sheet must be able to spell out.
  let usualToken = new URLSearchParams(location.search).get("token");
  const addressOf = (path, question, token = usualToken) =>
    `${path}?${new URLSearchParams({ token, ask: JSON.stringify(question) })}`;
  async function ask(path, question, { token, read = (response) => response.json() } = {}) {
    try {
      const signal = AbortSignal.timeout(LONGEST_ANSWER_MILLISECONDS);
      const response = await fetch(addressOf(path, question, token), { signal });
      if (!response.ok) throw Object.assign(new Error(await response.text()), { response });
      return await read(response);
    } catch (cause) {
      throw new NoAnswer(path, { cause });
    }
  }
  const idsOf = (runs) => runs.map(({ id }) => id);
  const pointsOf = (runs) => runs.map(({ id, points }) => [id, points]);
  // The last answer for each subject is used again while the question and the runs stay the same.
  const answers = new Map();
  let detailed = { ids: null };
  async function remembered(subject, version, get) {
    const text = JSON.stringify(version);
    if (answers.get(subject)?.text !== text) answers.set(subject, { text, answer: get() });
    const { answer } = answers.get(subject);
    answer.catch(() => answers.delete(subject));
    return answer;
  }
  return {
    // A server that was started again numbers the runs anew, so nothing else is asked of it before its whole state.
    async state(since) {
      try {
        return await ask("state", since);
      } catch (error) {
        const salt = error.cause.response?.headers.get("Trackhub-Salt");
        if (!salt) throw error;
        const token = await tokenFor(salt);
        const state = await ask("state", 0, { token });
        [usualToken, detailed] = [token, { ids: null }];
        answers.clear();
        history.replaceState(null, "", `?token=${token}${location.hash}`);
        return { ...state, isRestart: true };
      }
    },
    async curves(runs, keys, axis, window, nearby = []) {
      const answers = [];
      for (let first = 0; first < keys.length; first += KEYS_AT_ONCE) {
        const some = keys.slice(first, first + KEYS_AT_ONCE);
        const question = [idsOf(runs), some, axis.key ?? null, Boolean(axis.byTime), window ?? null];
        const get = () => ask("curves", [...question, nearby], { read: ({ body }) => unpackCurves(body, some) });
        const curves = await remembered(JSON.stringify([some, axis]), [question, pointsOf(runs)], get);
        answers.push(curves.toSorted((one, other) => some.indexOf(one.key) - some.indexOf(other.key)));
      }
      return answers.flat();
    },
    extremes: (runs) => remembered("extremes", pointsOf(runs), () => ask("extremes", idsOf(runs))),
    console: (run, first) => ask("console", [run, first]),
    // Gives null for an item that has been replaced meanwhile.
    async open(kind, { run, key }, item) {
      const question = [run, kind, key, item.id];
      const opened = await ask("item", question);
      const rowsFrom = (first) => ask("item", [...question, first]);
      return opened && { ...item, ...opened, file: addressOf("file", question), rowsFrom };
    },
    // Listing media takes time, so news of the same runs is fetched only now and then.
    details(runs) {
      const ids = idsOf(runs);
      if (`${ids}` !== `${detailed.ids}` || Date.now() > detailed.time + DETAILS_MILLISECONDS) {
        const version = runs.map(({ id, records }) => [id, records]);
        if (JSON.stringify(version) !== JSON.stringify(detailed.version)) detailed = { ids, version, time: Date.now() };
      }
      return remembered("details", detailed.version, () => ask("details", ids));
    },
  };
}

const source = content.served ? serverSource() : await fileSource();
