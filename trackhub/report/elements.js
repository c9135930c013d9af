// What every part of the page shares. Users' text never reaches plotly, and reaches the page only as text nodes, or as
// the HTML that markdown.py has made of it.

const content = JSON.parse(document.getElementById("content").textContent);
const controls = document.getElementById("controls").elements;
const runs = content.runs;
const hiddenRuns = new Set();
const PALETTE = [
  "#2f6fed", "#f0731d", "#17a673", "#dc3a55", "#8b5cf6", "#0fb0cf", "#c99a06", "#e561b8", "#7a8699", "#7fa81c",
];

const colorOf = (number) => PALETTE[number] ?? `hsl(${Math.round(number * 137.5) % 360}, 60%, 50%)`;
const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.flat().filter((child) => child || child === 0));
  return made;
}

function swatch(color, dash = "solid") {
  const made = element("i", { className: `swatch ${dash}` });
  made.style.color = color;
  return made;
}

const runTag = (number) => [swatch(colorOf(number)), runs[number].label];

function formatNumber(value) {
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "NaN" : value > 0 ? "+inf" : "-inf";
  const size = Math.abs(value);
  if (Number.isInteger(value) && size < 1e9) return value.toLocaleString("en");
  const rounded = Number(value.toPrecision(5));
  return size < 1e-4 || size >= 1e5 ? rounded.toExponential() : String(rounded);
}

function formatDuration(seconds) {
  if (seconds < 60) return `${Math.max(0, seconds).toFixed(1)} s`;
  const [size, unit, parts, part] =
    seconds < 3600 ? [1, "min", 60, "s"] : seconds < 86400 ? [60, "h", 60, "min"] : [3600, "d", 24, "h"];
  const count = Math.floor(seconds / size);
  return `${Math.floor(count / parts)} ${unit} ${count % parts} ${part}`;
}

const formatDate = (seconds) =>
  new Date(seconds * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

async function inflate(id) {
  const text = atob(document.getElementById(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate")));
}

// Fills `holder` a page at a time, and returns the button that adds the next.
function paged(holder, items, make, pageSize) {
  let shown = 0;
  const button = element("button", { className: "more", type: "button", onclick: () => show(pageSize * 4) });
  function show(count) {
    holder.append(...items.slice(shown, (shown += count)).map(make));
    button.hidden = shown >= items.length;
    button.textContent = `Show more (${(items.length - shown).toLocaleString("en")} left)`;
  }
  show(pageSize);
  return button;
}

// A card is drawn when it nears the window, and again after a change only once it is there.
const nearCards = new Set();
const staleCards = new Set();
const cardWatcher = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) nearCards[isIntersecting ? "add" : "delete"](target);
    drawSoon();
  },
  { rootMargin: "300px" },
);
let drawTimer;

function drawSoon() {
  clearTimeout(drawTimer);
  drawTimer = setTimeout(() => {
    const next = [...nearCards].find((card) => staleCards.has(card));
    if (!next) return;
    staleCards.delete(next);
    drawSoon();
    next.draw();
    next.ariaBusy = "false";
  });
}

function redraw(cards = document.querySelectorAll(".card")) {
  for (const card of cards) {
    staleCards.add(card);
    card.ariaBusy = "true";
  }
  drawSoon();
}

function forgetCards() {
  cardWatcher.disconnect();
  nearCards.clear();
  staleCards.clear();
  document.querySelectorAll(".js-plotly-plot").forEach((plot) => Plotly.purge(plot));
}

function card(title, draw, ...children) {
  const widen = element("button", { className: "widen", type: "button", title: "Enlarge or shrink" });
  const heading = element("div", { className: "heading" }, element("h3", { title }, title), widen);
  const made = element("article", { className: "card", draw }, heading, ...children);
  widen.onclick = () => {
    made.classList.toggle("wide");
    made.scrollIntoView({ block: "nearest" });
    redraw([made]);
  };
  cardWatcher.observe(made);
  redraw([made]);
  return made;
}
