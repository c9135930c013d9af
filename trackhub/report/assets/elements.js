// What every part of the page shares. Users' text reaches plotly only escaped, and the page only as text nodes, or as
// the HTML that markdown.py has made of it.

const byId = (id) => document.getElementById(id);
const content = JSON.parse(byId("content").textContent);
const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const naturally = new Intl.Collator("en", { numeric: true }).compare;
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return made;
}

const button = (properties, ...children) => element("button", { type: "button", ...properties }, ...children);
const remark = (text) => element("p", { className: "note" }, text);
const asNotes = (notes) => notes.filter(Boolean).map((note) => element("span", { className: "note" }, note));

function swatch(color, dash = "solid") {
  const made = element("i", { className: `swatch ${dash}` });
  made.style.color = color;
  return made;
}

// From a thousand up, a number keeps its tenths, so that 123,456.7 is not 123,459.7.
function formatNumber(value, digits = 5) {
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "NaN" : value > 0 ? "+inf" : "-inf";
  const size = Math.abs(value);
  if (Number.isSafeInteger(value) && size < 1e12) return value.toLocaleString("en");
  if (size >= 1e9) return Number(value.toPrecision(8)).toExponential();
  if (size >= 1000) return value.toLocaleString("en", { maximumSignificantDigits: 8 });
  const rounded = Number(value.toPrecision(digits));
  return size && size < 1e-4 ? rounded.toExponential() : String(rounded);
}

const formatExactly = (value) => formatNumber(value, 7);

function formatDuration(seconds) {
  if (seconds < 60) return `${Math.max(0, seconds).toFixed(1)} s`;
  const [size, unit, parts, part] =
    seconds < 3600 ? [1, "min", 60, "s"] : seconds < 86400 ? [60, "h", 60, "min"] : [3600, "d", 24, "h"];
  const count = Math.floor(seconds / size);
  return `${Math.floor(count / parts)} ${unit} ${count % parts} ${part}`;
}

const DATE_FORMAT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
const formatDate = (seconds) => DATE_FORMAT.format(seconds * 1000);

// The lowest and the highest finite number; Infinity and -Infinity if there is none.
function extent(numbers) {
  let [low, high] = [Infinity, -Infinity];
  for (const number of numbers) {
    if (Number.isFinite(number)) [low, high] = [Math.min(low, number), Math.max(high, number)];
  }
  return [low, high];
}

// The mean and the sample standard deviation of the finite numbers.
function spreadOf(numbers) {
  const finite = numbers.filter(Number.isFinite);
  const mean = finite[0] + finite.reduce((sum, number) => sum + (number - finite[0]), 0) / finite.length;
  const squares = finite.reduce((sum, number) => sum + (number - mean) ** 2, 0);
  return { mean, deviation: finite.length > 1 ? Math.sqrt(squares / (finite.length - 1)) : NaN, count: finite.length };
}

// Fills `holder` a page at a time, and returns the button that adds the next. A named list keeps its length when it is
// made again.
const listLengths = new Map();
function paged(holder, items, make, pageSize, name) {
  let shown = 0;
  const more = button({ className: "more", onclick: () => show(pageSize * 4) });
  function show(count) {
    holder.append(...items.slice(shown, (shown += count)).map(make));
    if (name) listLengths.set(name, shown);
    more.hidden = shown >= items.length;
    more.textContent = `Show more (${(items.length - shown).toLocaleString("en")} left)`;
  }
  show(listLengths.get(name) ?? pageSize);
  return more;
}

// Replaces a holder's children, and gives the focus back to the one of the same `name`.
function refill(holder, ...children) {
  const name = holder.contains(document.activeElement) && document.activeElement.name;
  holder.replaceChildren(...children.flat(Infinity).filter(Boolean));
  if (name) holder.querySelector(`[name="${CSS.escape(name)}"]`)?.focus({ preventScroll: true });
}

// Gives a holder a child for each entry, which is an id and what makes the child. One that it has already stays as it
// is, with its focus, its scrolling and its players. Returns the children.
function keep(holder, entries) {
  const known = Map.groupBy(holder.children, (child) => child.madeFor);
  const children = entries.map(([id, make]) => known.get(id)?.shift() ?? Object.assign(make(), { madeFor: id }));
  for (const child of [...known.values()].flat()) {
    forgetCards(child);
    child.remove();
  }
  children.forEach((child, place) => {
    const present = holder.children[place] ?? null;
    if (present !== child) holder.insertBefore(child, present);
  });
  return children;
}

// Like `paged`, but it keeps the children that `body` has, and hands each its item's news through `update`.
function keepPaged(body, items, make, idOf, className, name) {
  const [holder, more] = keep(body, [
    ["items", () => element("div", { className })],
    ["more", () => button({ className: "more" })],
  ]);
  const shown = items.slice(0, listLengths.get(name) ?? 12);
  const entries = shown.map((item) => [idOf(item), () => make(item)]);
  keep(holder, entries).forEach((child, place) => child.update?.(shown[place]));
  more.hidden = shown.length === items.length;
  more.textContent = `Show more (${(items.length - shown.length).toLocaleString("en")} left)`;
  more.onclick = () => {
    listLengths.set(name, shown.length + 48);
    keepPaged(body, items, make, idOf, className, name);
  };
}

// Whether `sources` differ from those that the holder was last made of.
function isOutdated(holder, sources) {
  const before = holder.madeOf;
  holder.madeOf = JSON.stringify(sources);
  return holder.madeOf !== before;
}

// Tests whole names against a shell-style pattern, as Python's `fnmatchcase` does.
function globTest(pattern) {
  const translated = pattern.replace(/\[(!?)([^\]]+)\]|\*+|[^\w]/g, (part, not, set) => {
    if (set) return `[${not && "^"}${set.replace(/[\\^]/g, "\\$&")}]`;
    return part[0] === "*" ? ".*" : part === "?" ? "." : `\\${part}`;
  });
  return regexTest(`^${translated}$`, "s");
}

function regexTest(text, flags) {
  try {
    const pattern = new RegExp(text, flags);
    return (name) => pattern.test(name);
  } catch {
    return () => false;
  }
}

function matcher(text) {
  const tests = [(name) => name.toLowerCase().includes(text.toLowerCase()), regexTest(text, "i"), globTest(text)];
  return (name) => tests.some((test) => test(name));
}
