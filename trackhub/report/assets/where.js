// The conditions of "Find runs". They mean what they do in where.py, and a bare word is looked for in labels and params.

const SIGNS = ["<", "<=", ">", ">=", "=", "==", "!=", "~"];
const TOKEN = /'[^']*'|"[^"]*"|[<>=!~]+|[()]|(?:\[[^\]]*\]|[^\s()<>=!~'"])+|\S/g;
const MOST_TOKENS = 400;
const unquoted = (word) => word.replace(/^(["'])([^]*)\1$/, "$2");

// The words for each split, in the order of goals.py's preference.
const SPLITS = ["val|valid|validation|eval|evaluation|dev", "test|testing", "", "train|training"];

function parseKey(key) {
  const words = SPLITS.filter(Boolean).join("|");
  const found = key.match(new RegExp(`^(${words})[/_.-](?=.)|(?<=.)[/_.-](${words})$`, "i"));
  const word = (found?.[1] ?? found?.[2] ?? "").toLowerCase();
  const split = SPLITS.findIndex((spellings) => spellings.split("|").includes(word));
  return { key, split, name: found ? key.slice(0, found.index) + key.slice(found.index + found[0].length) : key };
}

// As `full_key` in goals.py.
function fullKey(name) {
  const [wanted, keys] = [parseKey(name), content.metrics.map(([key]) => parseKey(key))];
  const isEvaluation = ({ key }) => Number(key.startsWith("evaluation/"));
  keys.sort(inTurn([byValue(({ split }) => split, 1), byValue(isEvaluation, 1), byValue(({ key }) => key, 1)]));
  const found =
    keys.find(({ key }) => key === name) ??
    keys.find((one) => one.name === name || (one.name === wanted.name && one.split === wanted.split)) ??
    keys.find(({ key }) => key.endsWith(`/${name}`));
  return found?.key;
}

// How to read what a condition names: a label, a param or its last part, or a metric.
function readerOf(name) {
  if (name === "diverged") return (run) => run.diverged.length > 0;
  if (["name", "notes", "status", "group", "project", "step"].includes(name)) return (run) => run[name];
  const params = new Map([
    ...content.differing.map((param, place) => [param, (run) => run.params[place]]),
    ...content.common.map(([param, text]) => [param, () => text]),
  ]);
  for (const wanted of [name, name.replace(/^params\./, "")]) {
    const found = params.has(wanted) ? [wanted] : [...params.keys()].filter((param) => param.endsWith(`.${wanted}`));
    if (found.length) return found.length === 1 ? params.get(found[0]) : undefined;
  }
  const metric = (key, mode) => key && goalOf(fullKey(key), mode);
  return (metric(name, "last") ?? metric(...(name.match(/^([^]*):(\w+)$/)?.slice(1) ?? [])))?.value;
}

// A param comes as text, or as its JSON.
function compares(value, sign, text) {
  const isNone = value === null || value === undefined || value === "null";
  const [number, limit, words, wanted] = [numberIn(value), numberIn(text), `${value}`.toLowerCase(), text.toLowerCase()];
  const packed = (list) => list.replace(/\s/g, "").replaceAll("'", '"');
  const isSame = number === limit || words === wanted || (words[0] === "[" && packed(words) === packed(wanted));
  const isEqual = isNone ? ["none", "null"].includes(wanted) : isSame;
  if (sign === "~") return !isNone && globTest(`*${wanted}*`)(words);
  const results = { "<": number < limit, "<=": number <= limit, ">": number > limit, ">=": number >= limit };
  return { ...results, "!=": !isEqual }[sign] ?? isEqual;
}

function holdsWord(word) {
  const matches = matcher(word);
  const labelsOf = (run) => [run.label, run.status, run.group, run.project, run.diverged.length && "diverged"];
  return (run) => [...labelsOf(run), ...run.tags, ...run.params].filter(Boolean).some(matches);
}

// The text is being typed, so what is unfinished holds for every run. `unknown` has the names that mean nothing.
function runFilter(text) {
  const tokens = (text.match(TOKEN) ?? []).slice(0, MOST_TOKENS);
  const unknown = [];
  const isNext = (...words) => words.includes(tokens[0]?.toLowerCase());
  const skip = (...words) => isNext(...words) && tokens.shift();

  function any() {
    const tests = [all()];
    while (skip("or", "||") && tokens.length) tests.push(all());
    return (run) => tests.some((test) => test(run));
  }
  function all() {
    const tests = [];
    while (tokens.length && !isNext("or", "||", ")")) if (!skip("and", "&&")) tests.push(one());
    return (run) => tests.every((test) => test(run));
  }
  function one() {
    if (skip("not")) {
      const negated = tokens.length ? one() : () => false;
      return (run) => !negated(run);
    }
    if (skip("(")) {
      const test = any();
      skip(")");
      return test;
    }
    const name = unquoted(tokens.shift());
    return isNext(...SIGNS) ? comparison(name, tokens.shift(), tokens.shift()) : holdsWord(name);
  }
  function comparison(name, sign, word) {
    if (word === undefined) return () => true;
    const holds = (value) => compares(value, sign, unquoted(word));
    if (name === "tag") return (run) => (sign === "!=" ? run.tags.every(holds) : run.tags.some(holds));
    const read = readerOf(name);
    if (!read) unknown.push(name);
    return read ? (run) => holds(read(run)) : holdsWord(name + sign + word); // Sweeps name runs such as `lr=0.1`.
  }
  return { passes: any(), unknown };
}
