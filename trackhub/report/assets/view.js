// All that the user has chosen. It lives in the address, so that it survives a reload and can be passed on.

// Each text is empty by default. `runs` is "all" or "none", which `hide` and `show` make exceptions to.
const TEXTS = ["find", "metric", "sort", "runs", "by", "filter", "smoothing", "axis", "scale"];
const SETS = ["hide", "show", "over", "wide", "off", "closed", "panel", "flip", "order"];
// By card: `zoom` has two ends of the horizontal axis and perhaps two of the vertical, and `step` a slider's step.
const MAPS = ["zoom", "step"];

function readView() {
  const address = new URLSearchParams(location.hash.slice(1));
  const numbersByName = (name) =>
    address
      .getAll(name)
      .map((entry) => entry.match(/^([^]*)@([^@]+)$/))
      .filter(Boolean)
      .map(([, card, numbers]) => [card, numbers.split("_").map(Number)])
      .filter(([, numbers]) => numbers.every(Number.isFinite));
  return Object.fromEntries([
    ...TEXTS.map((name) => [name, address.get(name) ?? ""]),
    ...SETS.map((name) => [name, new Set(address.getAll(name))]),
    ...MAPS.map((name) => [name, new Map(numbersByName(name))]),
  ]);
}

const view = readView();

function saveView() {
  const address = new URLSearchParams([
    ...TEXTS.filter((name) => view[name]).map((name) => [name, view[name]]),
    ...SETS.flatMap((name) => [...view[name]].map((member) => [name, member])),
    ...MAPS.flatMap((name) => [...view[name]].map(([card, numbers]) => [name, `${card}@${numbers.join("_")}`])),
  ]);
  try {
    history.replaceState(null, "", `#${address}`);
  } catch {
    // Sandboxed frames refuse, as does Safari when a slider is dragged for long.
  }
}

function setMember(set, member, isIn = !set.has(member)) {
  set[isIn ? "add" : "delete"](member);
  saveView();
}

addEventListener("hashchange", () => location.reload());
