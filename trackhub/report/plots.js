// The look that all plots share, and the tooltip.

const MUTED = "#7a8394";
const GRID = "rgba(122, 131, 148, 0.16)";
const tooltip = document.getElementById("tooltip");

function drawPlot(plot, traces, { xaxis, yaxis, ...layout }) {
  const axis = { gridcolor: GRID, zeroline: false, automargin: true, exponentformat: "e", ticklabelstandoff: 4 };
  const spike = { showspikes: true, spikemode: "across", spikethickness: -1, spikedash: "solid", spikecolor: MUTED };
  Plotly.react(
    plot,
    traces.map((trace) => ({ type: "scatter", mode: "lines", hoverinfo: "none", ...trace })),
    {
      width: plot.clientWidth,
      height: plot.clientHeight,
      margin: { l: 44, r: 12, t: 6, b: 24 },
      font: { family: getComputedStyle(plot).fontFamily, size: 11, color: MUTED },
      paper_bgcolor: "rgba(0, 0, 0, 0)",
      plot_bgcolor: "rgba(0, 0, 0, 0)",
      showlegend: false,
      hovermode: "x",
      hoverdistance: -1,
      dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // A finger must still scroll the page.
      xaxis: { ...axis, ...spike, type: "linear", ...xaxis },
      yaxis: { ...axis, ...yaxis },
      ...layout,
    },
    { displayModeBar: false, showTips: false, doubleClick: false, showAxisRangeEntryBoxes: false },
  );
  // Plotly's own double click must fit in 300 ms, however busy the page, and its drag cover swallows `dblclick`.
  plot.onmousedown = ({ detail: clicks }) => {
    tooltip.hidden = true;
    if (clicks === 2) Plotly.relayout(plot, { "xaxis.autorange": true, "yaxis.autorange": true });
  };
}

// `rowsAt(x)` gives the tooltip's table: the headings, then a row of cells for each line.
function onHover(plot, rowsAt) {
  plot.removeAllListeners("plotly_hover");
  plot.onmouseleave = () => (tooltip.hidden = true);
  plot.on("plotly_hover", ({ xvals, event }) => {
    const rows = rowsAt(xvals[0]).map((cells, index) =>
      element("tr", {}, cells.map((cell) => element(index ? "td" : "th", {}, cell))),
    );
    tooltip.replaceChildren(element("table", {}, rows));
    tooltip.hidden = false;
    const [width, height] = [tooltip.offsetWidth, tooltip.offsetHeight];
    const left = event.clientX + width + 32 < innerWidth ? event.clientX + 16 : event.clientX - width - 16;
    tooltip.style.left = `${Math.max(4, left)}px`;
    tooltip.style.top = `${Math.max(4, Math.min(event.clientY + 16, innerHeight - height - 4))}px`;
  });
}
