// The look that all plots share, and reading and zooming them by mouse, finger or keyboard. Plotly only draws.

const MUTED = "#7a8394";
const GRID = "rgba(122, 131, 148, 0.16)";
const LEAST_DRAG = 12; // Pixels.
const REACH = 4; // Pixels to either side of the pointer, in which a spike can be read.
const KEY_STRIDES = 40; // How many presses of an arrow cross a plot of many points.
const PLOT_HELP = "Arrow keys read values, plus and minus zoom, and 0 resets.";
const tooltip = byId("tooltip");

const zoomWindow = (id) => (view.zoom.get(id)?.length > 1 ? view.zoom.get(id).slice(0, 2) : undefined);

// Returns a frame for `drawPlot`. A plot's zoom is kept in the view under `id`.
function plotFrame(id, title) {
  const [plot, marker] = [element("div", { className: "plot" }), element("div", { className: "marker", hidden: true })];
  const reset = button({ className: "reset", hidden: true, onclick: () => zoomTo(frame, null) }, "Reset zoom");
  const properties = { className: "frame", tabIndex: 0, role: "application", ariaLabel: `${title}. ${PLOT_HELP}` };
  const frame = element("div", { ...properties, plot, marker, reset, zoomId: id }, plot, marker, reset);
  followPointer(frame);
  frame.onkeydown = (event) => followKey(frame, event);
  frame.onblur = () => stopReading(frame);
  return frame;
}

// `rowsAt(x, y, how)` gives the tooltip's table: the headings, then a row for each line. The zoom's x is in `unit`s, and
// `stops` are the places that the arrow keys go to.
function drawPlot(frame, traces, { xaxis, yaxis, ...layout }, { rowsAt, stops, unit = 1 }) {
  const { plot } = frame;
  const axis = { gridcolor: GRID, zeroline: false, automargin: true, exponentformat: "e", ticklabelstandoff: 4 };
  const [left, right, bottom, top] = view.zoom.get(frame.zoomId) ?? [];
  const range = (low, high) => Math.abs(high - low) > 0 && { range: [low, high], autorange: false };
  Plotly.react(
    plot,
    traces.map((trace) => ({ type: "scatter", mode: "lines", ...trace })),
    {
      width: plot.clientWidth,
      height: plot.clientHeight,
      margin: { l: 44, r: 12, t: 6, b: 24 },
      font: { family: getComputedStyle(plot).fontFamily, size: 11, color: MUTED },
      paper_bgcolor: "rgba(0, 0, 0, 0)",
      plot_bgcolor: "rgba(0, 0, 0, 0)",
      showlegend: false,
      xaxis: { ...axis, type: "linear", ...xaxis, ...range(left / unit, right / unit) },
      yaxis: { ...axis, ...yaxis, ...range(bottom, top) },
      ...layout,
    },
    { staticPlot: true },
  );
  Object.assign(frame, { rowsAt, stops, unit });
  frame.reset.hidden = left === undefined;
  if (frame.reading) readAt(frame, ...frame.reading);
}

// The axes as they are drawn: where they lie in the frame, and the value at a pixel. A log axis gives exponents.
function axesOf({ plot }) {
  const { xaxis, yaxis, _size: size } = plot._fullLayout;
  const [left, width, height] = [size.l, size.w, size.h * yaxis.domain[1]];
  const top = size.t + size.h - height;
  const along = ([start, end], share) => start + (end - start) * clamp(share, 0, 1);
  return {
    ...{ left, top, width, height, range: xaxis.range, isLog: yaxis.type === "log" },
    xAt: (pixel) => along(xaxis.range, (pixel - left) / width),
    yAt: (pixel) => along(yaxis.range, 1 - (pixel - top) / height),
    pixelOf: (x) => left + (width * (x - xaxis.range[0])) / (xaxis.range[1] - xaxis.range[0]),
  };
}

function zoomTo(frame, range, keepsReading = false) {
  if (range) view.zoom.set(frame.zoomId, [range[0] * frame.unit, range[1] * frame.unit, ...range.slice(2)]);
  else view.zoom.delete(frame.zoomId);
  if (document.activeElement === frame.reset) frame.focus({ preventScroll: true });
  saveView();
  if (!keepsReading) stopReading(frame);
  redraw([frame.closest(".card")]);
}

function mark({ marker }, left, top, width, height) {
  Object.assign(marker.style, { left: `${left}px`, top: `${top}px`, width: `${width}px`, height: `${height}px` });
  marker.hidden = false;
}

// Shows the values at a pixel of the frame. `by` is "keys" or a pointer's type. The tooltip keeps clear of a finger.
function readAt(frame, pixelX, pixelY, by) {
  const [axes, above, isByKeys] = [axesOf(frame), by === "touch", by === "keys"];
  const reach = isByKeys ? 0 : (REACH * (axes.range[1] - axes.range[0])) / axes.width;
  const y = axes.isLog ? 10 ** axes.yAt(pixelY) : axes.yAt(pixelY);
  const rows = frame.rowsAt(axes.xAt(pixelX), y, { reach, isByKeys });
  if (rows.length < 2) return stopReading(frame);
  frame.reading = [pixelX, pixelY, by];
  mark(frame, clamp(pixelX, axes.left, axes.left + axes.width), axes.top, 0, axes.height);
  const row = (cells, index) =>
    element(
      "tr",
      { className: cells.isNearest ? "nearest" : "" },
      cells.map((cell) => element(index ? "td" : "th", {}, cell)),
    );
  tooltip.replaceChildren(element("table", {}, rows.map(row)));
  tooltip.hidden = false;
  const [box, width, height] = [frame.getBoundingClientRect(), tooltip.offsetWidth, tooltip.offsetHeight];
  const [x, top] = [box.left + pixelX, above ? box.top + pixelY - height - 32 : box.top + pixelY + 16];
  tooltip.style.left = `${Math.max(4, x + width + 32 < innerWidth ? x + 16 : x - width - 16)}px`;
  tooltip.style.top = `${clamp(top, 4, Math.max(4, innerHeight - height - 4))}px`;
}

function stopReading(frame) {
  if (frame.reading) tooltip.hidden = true;
  frame.reading = null;
  frame.marker.hidden = true;
}

// A tap or a hover reads, and a drag zooms. A finger that moves up or down still scrolls the page.
function followPointer(frame) {
  let start = null;
  function pixelOf({ clientX, clientY }) {
    const box = frame.getBoundingClientRect();
    return [clientX - box.left, clientY - box.top];
  }
  // The corners of what has been dragged over, or null while that is too little. A flat drag takes the whole height.
  function dragged(event) {
    const [[x, y], { top, height }] = [pixelOf(event), axesOf(frame)];
    if (!start || Math.abs(x - start[0]) < LEAST_DRAG) return null;
    const isFlat = event.pointerType === "touch" || Math.abs(y - start[1]) < 2 * LEAST_DRAG;
    return { xs: extent([x, start[0]]), ys: isFlat ? [top, top + height] : extent([y, start[1]]), isFlat };
  }
  frame.onpointerdown = (event) => {
    if (!frame.rowsAt || event.button || event.target === frame.reset) return;
    start = pixelOf(event);
    frame.setPointerCapture(event.pointerId);
  };
  frame.onpointermove = (event) => {
    if (!frame.rowsAt) return;
    const box = dragged(event);
    if (box) {
      stopReading(frame);
      mark(frame, box.xs[0], box.ys[0], box.xs[1] - box.xs[0], box.ys[1] - box.ys[0]);
    } else if (event.pointerType !== "touch") readAt(frame, ...pixelOf(event));
  };
  frame.onpointerup = (event) => {
    if (!start) return;
    const [box, { xAt, yAt }] = [dragged(event), axesOf(frame)];
    start = null;
    if (box) return zoomTo(frame, [...box.xs.map(xAt), ...(box.isFlat ? [] : box.ys.map(yAt).reverse())]);
    frame.focus({ preventScroll: true });
    readAt(frame, ...pixelOf(event), event.pointerType);
  };
  frame.onpointercancel = () => {
    start = null;
    stopReading(frame);
  };
  frame.onpointerleave = ({ pointerType }) => pointerType === "touch" || stopReading(frame);
  frame.ondblclick = () => zoomTo(frame, null);
}

function followKey(frame, event) {
  if (!frame.rowsAt || event.ctrlKey || event.metaKey || event.altKey) return;
  const {
    range: [low, high],
    top,
    height,
    xAt,
    pixelOf,
  } = axesOf(frame);
  const at = frame.reading ? xAt(frame.reading[0]) : null;
  const stops = [...new Set(frame.stops())].filter((x) => x >= low && x <= high).sort((one, other) => one - other);
  const stride = (high - low) / (event.shiftKey ? 1e9 : KEY_STRIDES);
  const goTo = (x) => x !== undefined && readAt(frame, pixelOf(x), top + height / 2, "keys");
  const zoomBy = (factor, middle = at ?? (low + high) / 2) =>
    zoomTo(frame, [middle + (low - middle) * factor, middle + (high - middle) * factor], true);
  const action = {
    ArrowRight: () => goTo(at === null ? stops[0] : (stops.find((x) => x > at + stride) ?? stops.at(-1))),
    ArrowLeft: () => goTo(at === null ? stops.at(-1) : (stops.findLast((x) => x < at - stride) ?? stops[0])),
    Home: () => goTo(stops[0]),
    End: () => goTo(stops.at(-1)),
    "+": () => zoomBy(0.5),
    "=": () => zoomBy(0.5),
    "-": () => zoomBy(2),
    0: () => zoomTo(frame, null),
    Escape: () => stopReading(frame),
  }[event.key];
  if (!action) return;
  event.preventDefault();
  action();
}

const stopAllReading = () => document.querySelectorAll(".frame").forEach(stopReading);
addEventListener("wheel", stopAllReading, { passive: true });
addEventListener("touchstart", stopAllReading, { passive: true });
