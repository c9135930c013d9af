// Saving a chart as a picture, with its title and legend, or as numbers.

const PICTURE = { margin: 14, line: 18, sharpness: 2 };
const PAINT = ["fill", "stroke", "stroke-width", "stroke-dasharray", "opacity", "font-size", "paint-order"];
const SWATCH_DASHES = { dash: "5 3", dot: "2 2", dashdot: "6 2 2 2" };

// Where a spreadsheet could see a formula, as in spreadsheets.py.
const FORMULA = /(?<=^|[;\t\r\n])[\s\0-\x1f"]*[=+\-@\uff1d\uff0b\uff0d\uff20]/g;

function csvCell(cell) {
  if (typeof cell !== "number") return `"${(cell ?? "").replace(FORMULA, "'$&").replaceAll('"', '""')}"`;
  if (!Number.isFinite(cell)) return Number.isNaN(cell) ? "nan" : cell > 0 ? "inf" : "-1e999";
  return cell;
}

// The page has fractions to eight digits. `thinned_from` is the size of a curve of which points are left out.
function curvesTable(curves, axis = {}) {
  const rounded = (value) => (Number.isInteger(value) ? value : Number(value.toPrecision(8)));
  const rowsOf = ({ run, key, steps, values, times, positions, kept, logged }) =>
    Array.from(steps, (step, index) => [
      ...[runsById.get(run).label, key, step, rounded(values[index]), Number(times[index].toFixed(3))],
      ...[kept < logged ? logged : "", ...(axis.isKey ? [positions[index]] : [])],
    ]);
  const head = ["run", "key", "step", "value", "seconds", "thinned_from", ...(axis.isKey ? [axis.label] : [])];
  return [head, ...curves.flatMap(rowsOf)];
}

// A copy that looks the same without the page's style sheet.
function paintedCopy(picture) {
  const copy = picture.cloneNode(true);
  const copies = copy.querySelectorAll("*");
  picture.querySelectorAll("*").forEach((original, index) => {
    const style = getComputedStyle(original);
    for (const name of PAINT) copies[index].style.setProperty(name, style.getPropertyValue(name));
  });
  return copy;
}

function pictureOf(card, title) {
  const { margin, line } = PICTURE;
  const { color, backgroundColor, fontFamily } = getComputedStyle(card);
  const layers = [...card.querySelectorAll("svg.main-svg, .sweep > svg")];
  const [plotWidth, plotHeight] = ["width", "height"].map((side) => Number(layers[0].getAttribute(side)));
  const pen = Object.assign(element("canvas").getContext("2d"), { font: `bold 12px ${fontFamily}` });
  let [x, y, width] = [margin, margin + line / 2, plotWidth + 2 * margin];
  function write(words, attributes = {}) {
    const made = shape("text", { x, y, fill: color, ...attributes }, words);
    x += pen.measureText(words).width + margin;
    width = Math.max(width, x);
    return made;
  }
  const parts = [write(title, { "font-weight": "bold" })];
  parts.push(shape("g", { transform: `translate(${margin} ${y + line / 2})` }, layers.map(paintedCopy)));
  [x, y] = [margin, y + plotHeight + line];
  parts.push(write(card.querySelector(".axis-label")?.textContent ?? "", { x: "50%", "text-anchor": "middle" }));
  x = Infinity;
  for (const entry of card.querySelectorAll(".legend > :is(span, [aria-pressed=true]), .legend > template")) {
    for (const one of entry.content?.children ?? [entry]) {
      const words = [...one.childNodes].map((node) => node.textContent).join(" ").trim();
      const sample = one.querySelector(".swatch");
      if (x + pen.measureText(words).width > plotWidth) [x, y] = [margin, y + line];
      if (sample) {
        const stroke = { stroke: sample.style.color, "stroke-dasharray": SWATCH_DASHES[sample.classList[1]] ?? "none" };
        parts.push(shape("line", { x1: x, x2: x + 16, y1: y - 4, y2: y - 4, "stroke-width": 2, ...stroke }));
        x += 22;
      }
      parts.push(write(words));
    }
  }
  const size = { width: Math.ceil(width), height: y + margin };
  const paper = shape("rect", { ...size, fill: backgroundColor });
  const picture = shape("svg", { ...size, "font-family": fontFamily, "font-size": 12 }, paper, parts);
  const text = new XMLSerializer().serializeToString(picture);
  return text.toWellFormed().replace(/[\0-\x08\v\f\x0e-\x1f\ufffe\uffff]/g, "\ufffd"); // XML cannot hold these.
}

async function pngOf(svg) {
  const image = element("img", { src: `data:image/svg+xml,${encodeURIComponent(svg)}` });
  await image.decode();
  const [width, height] = [image.width, image.height].map((side) => side * PICTURE.sharpness);
  const canvas = element("canvas", { width, height });
  canvas.getContext("2d").drawImage(image, 0, 0, width, height);
  return new Promise((resolve) => canvas.toBlob(resolve));
}

// A card that has been drawn has `table`, which gives its numbers as rows.
function saveMenu(title) {
  const formats = {
    png: (card) => pngOf(pictureOf(card, title)),
    svg: (card) => new Blob([pictureOf(card, title)], { type: "image/svg+xml" }),
    csv: (card) => new Blob(card.table().map((row) => `${row.map(csvCell)}\r\n`), { type: "text/csv" }),
  };
  async function save(format) {
    const card = menu.closest(".card");
    if (!card.table) return;
    const href = URL.createObjectURL(await formats[format](card));
    element("a", { href, download: `${title.replace(/[^\p{L}\p{N}]+/gu, "-").slice(0, 100)}.${format}` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
    menu.open = false;
    menu.firstChild.focus();
  }
  const choices = Object.keys(formats).map((format) => button({ onclick: () => save(format) }, format.toUpperCase()));
  const sheet = element("div", { className: "sheet" }, choices);
  const menu = element("details", { className: "menu" }, element("summary", {}, "Save"), sheet);
  return menu;
}
