// Params against a metric, in parallel coordinates: an upright axis for each, and a line for each listed run.

const MOST_AXES = 12;
const MOST_TICKS = 9;
const AXIS_GAP = 120;
const SWEEP = { height: 320, top: 40, bottom: 296, left: 16, right: 110 };
const NOT_SET = "–";

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children.flat());
  return made;
}

// Returns a value's height from 0 to 1, and the values to mark. Numbers that span decades get a log scale.
function scaleFor(values) {
  const distinct = [...new Set(values.filter((value) => value !== null))];
  const floor = values.includes(null) ? 0.1 : 0; // Runs that have no value go below all the others.
  const ticks = floor ? [null] : [];
  const lifted = (share) => (value) =>
    value === null ? 0 : floor + (1 - floor) * (distinct.length > 1 ? share(value) : 0.5);
  if (!distinct.every((value) => Number.isFinite(numberIn(value)))) {
    distinct.sort(naturally);
    return {
      ticks: [...ticks, ...distinct],
      heightOf: lifted((value) => distinct.indexOf(value) / (distinct.length - 1)),
    };
  }
  distinct.sort((one, other) => numberIn(one) - numberIn(other));
  const numbers = distinct.map(numberIn);
  const [least, most] = extent(numbers.filter((number) => number > 0));
  const isLog = numbers[0] >= 0 && most / least >= 30;
  // Zero lies a decade below the least, and a value that dwarfs the one before it no further than that above.
  const places = [0];
  for (const [index, number] of numbers.slice(1).entries()) {
    const decades = Math.log10(number / numbers[index]);
    places.push(places[index] + (isLog ? (decades > 3 ? 1 : decades) : number - numbers[index]));
  }
  const share = (value) => places[distinct.indexOf(value)] / (places.at(-1) || 1);
  return { ticks: [...ticks, ...distinct], heightOf: lifted(share) };
}

// Keeps both ends, and between them the marks that have room.
function spacedTicks({ ticks, heightOf }) {
  const kept = [];
  for (const tick of ticks) {
    const hasRoom =
      !kept.length ||
      (heightOf(tick) - heightOf(kept.at(-1)) >= 0.8 / MOST_TICKS && heightOf(tick) <= 1 - 0.8 / MOST_TICKS);
    if (hasRoom || tick === ticks.at(-1)) kept.push(tick);
  }
  return kept;
}

const cut = (text, length) => (text.length > length ? `…${text.slice(1 - length)}` : text);
const numberOrText = (text) => (`${Number(text)}` === text ? Number(text) : text);
const rankColor = (share) => `color-mix(in oklab, #f0731d ${Math.round(100 * (1 - share) ** 2)}%, #2f6fed)`;

function sweepPicture(goal, width, onChoice) {
  const varies = ({ read }) => listed.some((run) => read(run) !== read(listed[0]));
  const params = paramColumns().filter(varies);
  const axes = [...params.slice(0, MOST_AXES), { title: goal.name, read: goal.value }];
  const gap = Math.max(AXIS_GAP, (width - SWEEP.left - SWEEP.right) / Math.max(axes.length - 1, 1));
  const placed = axes.map((axis, place) => ({
    ...axis,
    ...scaleFor(listed.map(axis.read)),
    x: SWEEP.left + place * gap,
  }));
  const yOf = ({ heightOf }, value) => SWEEP.bottom - heightOf(value) * (SWEEP.bottom - SWEEP.top);
  const textOf = (value) =>
    value === null ? NOT_SET : typeof value === "number" ? formatNumber(value) : briefly(value);
  const lines = bestFirst(listed).map((run, rank) => {
    const points = placed.map((axis) => `${axis.x},${yOf(axis, axis.read(run))}`).join(" ");
    const title = [nameOf(run), ...axes.map(({ title, read }) => `${title}: ${textOf(read(run))}`)].join("\n");
    const kinds = [chosen.has(run) && "chosen", run.diverged.length && "diverged"].filter(Boolean).join(" ");
    const line = shape("polyline", { points, class: kinds }, shape("title", {}, title));
    line.style.stroke = goal.value(run) === null ? MUTED : rankColor(rank / listed.length);
    line.onclick = () => onChoice(run);
    return line;
  });
  const marks = placed.map((axis, place) => [
    shape("line", { x1: axis.x, x2: axis.x, y1: SWEEP.top, y2: SWEEP.bottom }),
    shape(
      "text",
      {
        x: axis.x + (place < axes.length - 1 ? -8 : SWEEP.right - 4),
        y: place < axes.length - 1 ? 26 : 12,
        class: "title",
        "text-anchor": place < axes.length - 1 ? "start" : "end",
      },
      place < axes.length - 1 ? cut(axis.title, Math.floor(gap / 7)) : axis.title,
    ),
    ...spacedTicks(axis).map((tick) => shape("text", { x: axis.x + 5, y: yOf(axis, tick) + 4 }, cut(textOf(tick), 15))),
  ]);
  const size = { width: placed.at(-1).x + SWEEP.right, height: SWEEP.height };
  const picture = shape(
    "svg",
    { ...size, role: "img", "aria-label": `Params against ${goal.name}` },
    lines.reverse(),
    ...marks,
  );
  return { picture, leftOut: params.slice(MOST_AXES).map(({ title }) => title) };
}

function sweepCard(onChoice) {
  const [holder, legend] = [element("div", { className: "sweep" }), element("div", { className: "legend" })];
  function draw() {
    const [goal] = goals();
    if (!goal || !listed.length) return holder.replaceChildren();
    const { picture, leftOut } = sweepPicture(goal, holder.clientWidth, onChoice);
    holder.replaceChildren(picture);
    made.table = () => [
      ["run", ...content.differing, goal.name],
      ...bestFirst(listed).map((run) => [run.label, ...run.params.map(numberOrText), goal.value(run)]),
    ];
    const notes = [
      [swatch(rankColor(0)), "best"],
      [swatch(rankColor(1)), "worst"],
      listed.some((run) => run.diverged.length) && [swatch(MUTED, "dash"), "diverged"],
      chosen.size < listed.length && "faint runs are not chosen",
      "pick a line to choose or drop its run",
      leftOut.length && `no room for ${leftOut.join(", ")}`,
    ];
    refill(legend, asNotes(notes));
  }
  const made = card("sweep", "Parallel coordinates", draw, holder, legend);
  return made;
}
