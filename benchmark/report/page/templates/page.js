// Renders the page's tables and plots. User text enters the DOM only as textContent, or escaped for Plotly.
"use strict";

const content = JSON.parse(document.getElementById("content").textContent);
const INITIAL_ROW_COUNT = 50;
const INITIAL_PLOT_COUNT = 6;
const LONG_TEXT_LENGTH = 36;
const DASHES = { fp32: "solid", fp16: "dashdot", bf16: "dash", int8: "dot", int4: "longdash", mixed: "longdashdot" };
const GLYPHS = {
  circle: "●", diamond: "◆", square: "■", "triangle-up": "▲", "triangle-down": "▼", cross: "✚",
  star: "★", "triangle-left": "◀", "triangle-right": "▶", hexagon: "⬢", pentagon: "⬟", hourglass: "⧗",
};
const SYMBOLS = Object.keys(GLYPHS);
const PRECISIONS = Object.keys(DASHES);
const compareText = new Intl.Collator("en", { numeric: true }).compare;
let filterTerms = [];

function appendElement(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function matchesFilter(text) {
  const lowercaseText = text.toLowerCase();
  return filterTerms.every((term) => lowercaseText.includes(term));
}

/** Render initialCount items, with a button that shows more. Return the function that resets the list. */
function paginateItems(section, container, initialCount, itemNoun, findItems, addItem) {
  const moreButton = appendElement(section, "button", { className: "more", onclick: showMoreItems });
  let items, shownCount;

  function showMoreItems() {
    const nextItems = items.slice(shownCount, shownCount + Math.max(initialCount, shownCount));
    nextItems.forEach(addItem);
    shownCount += nextItems.length;
    moreButton.disabled = shownCount === items.length;
    moreButton.hidden = moreButton.disabled && shownCount > 0;
    moreButton.textContent = shownCount
      ? `${shownCount} of ${items.length} ${itemNoun}: show more`
      : `No ${itemNoun} match the filter`;
  }

  return function resetItems() {
    container.querySelectorAll(".js-plotly-plot").forEach((plot) => Plotly.purge(plot));
    container.replaceChildren();
    [items, shownCount] = [findItems(), 0];
    showMoreItems();
  };
}

// Tables

function addTable(section, { headings, numeric, lines: rows }) {
  const table = appendElement(appendElement(section, "div", { className: "scroll", tabIndex: 0 }), "table");
  const header = appendElement(appendElement(table, "thead"), "tr");
  const body = appendElement(table, "tbody");
  const findRows = () => rows.filter((cells) => matchesFilter(cells.join(" ")));
  const resetItems = paginateItems(section, body, INITIAL_ROW_COUNT, "rows", findRows, addRow);

  function addRow(cells) {
    const row = appendElement(body, "tr");
    cells.forEach((text, column) => {
      const className = numeric[column] ? "number" : text.length > LONG_TEXT_LENGTH ? "long" : "";
      appendElement(row, "td", { textContent: text, className }).dataset.name = headings[column];
    });
  }

  function sortByColumn(heading, column) {
    const sign = heading.ariaSort === "descending" || (!heading.ariaSort && !numeric[column]) ? 1 : -1;
    for (const otherHeading of header.children) otherHeading.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    const compareCells = numeric[column] ? (a, b) => parseFloat(a) - parseFloat(b) : compareText;
    // Empty cells sort last in both directions.
    rows.sort((a, b) => !a[column] - !b[column] || sign * compareCells(a[column], b[column]) || 0);
    resetItems();
  }

  headings.forEach((name, column) => {
    const heading = appendElement(header, "th", { className: numeric[column] ? "number" : "" });
    appendElement(heading, "button", { textContent: name, onclick: () => sortByColumn(heading, column) });
  });
  return resetItems;
}

// Plots

function escapeHtml(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

/** Wrap and escape text, because Plotly does not wrap it. */
function wrapText(text, width) {
  const lines = text.match(new RegExp(`\\S.{0,${width}}(?=\\s|$)|\\S{1,${width}}`, "gu")) ?? [];
  return lines.map(escapeHtml).join("<br>");
}

function getThemeColor(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
}

/** Assign a color per engine and a marker per precision. Additional Configs with both equal get distinct markers. */
function addStyles(seriesList) {
  const countsByKey = new Map();
  for (const series of seriesList) {
    const key = `${series.engine} ${series.precision}`;
    const repeatCount = countsByKey.get(key) ?? 0;
    countsByKey.set(key, repeatCount + 1);
    const extraSymbolIndex = PRECISIONS.length + ((repeatCount - 1) % (SYMBOLS.length - PRECISIONS.length));
    series.symbol = SYMBOLS[repeatCount ? extraSymbolIndex : Math.max(0, PRECISIONS.indexOf(series.precision))];
    series.color = content.colours[series.engine];
  }
}

function buildErrorBars(series, values, color) {
  if (!series.low) return undefined;
  const getDistances = (bounds) => bounds.map((bound, index) => (bound ? Math.abs(bound - values[index]) : null));
  return {
    type: "data",
    array: getDistances(series.high),
    arrayminus: getDistances(series.low),
    color,
    thickness: 1,
    width: 3,
  };
}

function formatHoverText(chart, series, index) {
  const x = chart.kind === "history" ? content.runs[series.x[index]] : series.x[index];
  const lines = [series.name, `${chart.x}: ${x}`];
  if (series.y?.[index] != null) lines.push(`${chart.y}: ${series.y[index]}`);
  if (series.p99?.[index]) lines.push(`p99: ${series.p99[index]}`);
  if (series.low?.[index]) lines.push(`95% interval: ${series.low[index]} to ${series.high[index]}`);
  if (series.notes?.[index]) lines.push(series.notes[index]);
  return lines.map((line) => wrapText(line, 40)).join("<br>");
}

function buildTraces(chart, series, seriesIndex) {
  const hovertext = series.x.map((_, index) => formatHoverText(chart, series, index));
  const baseTrace = { x: series.x, hovertext, hoverinfo: "text" };
  if (chart.kind === "bars") {
    const error_x = buildErrorBars(series, series.x, getThemeColor("text"));
    return [
      { ...baseTrace, type: "bar", orientation: "h", y: [seriesIndex], marker: { color: series.color }, error_x },
    ];
  }
  const isDense = series.x.length > 60;
  const line = {
    ...baseTrace,
    y: series.y,
    mode: chart.kind === "points" ? "markers" : "lines+markers",
    line: { color: series.color, dash: DASHES[series.precision], width: series.regressed ? 3 : 1.5 },
    marker: {
      color: series.color,
      size: series.x.map((_, index) => (chart.kind === "points" ? 10 : series.notes?.[index] ? 9 : isDense ? 2 : 6)),
      symbol: series.x.map((_, index) => (series.notes?.[index] ? `${series.symbol}-open` : series.symbol)),
      line: { width: 0 },
      opacity: 1,
    },
    error_y: buildErrorBars(series, series.y, series.color),
  };
  if (chart.kind === "load") return [line, ...buildLoadTraces(chart, series, seriesIndex, line)];
  return chart.kind === "history" ? [line, buildMissingTrace(series, hovertext)] : [line];
}

/** Return the p99 line, and a trace that marks each overloaded rate above every latency of the chart. */
function buildLoadTraces(chart, series, seriesIndex, medianTrace) {
  const p99Trace = {
    ...medianTrace,
    name: "p99",
    y: series.p99,
    line: { ...medianTrace.line, width: 1 },
    marker: { color: series.color, size: 7, symbol: `${series.symbol}-open` },
  };
  const maxLatency = Math.max(...chart.series.flatMap(({ y, p99 }) => [...y, ...p99]));
  const selectOverloaded = (values) => values.filter((_, index) => series.y[index] === null);
  const overloadedTrace = {
    name: "overloaded",
    x: selectOverloaded(series.x),
    y: selectOverloaded(series.x).map(() => 1.5 * maxLatency * 1.15 ** seriesIndex),
    hovertext: selectOverloaded(medianTrace.hovertext),
    hoverinfo: "text",
    mode: "markers",
    marker: { symbol: "x", size: 10, color: series.color },
  };
  return [p99Trace, overloadedTrace];
}

/** Return a trace that marks each run with no measurement, at the y value of the previous measured run. */
function buildMissingTrace(series, hovertext) {
  const trace = { x: [], y: [], hovertext: [], hoverinfo: "text", mode: "markers", name: "no measurement" };
  let lastValue = series.y.find((value) => value !== null);
  series.y.forEach((value, index) => {
    lastValue = value ?? lastValue;
    if (value !== null) return;
    trace.x.push(series.x[index]);
    trace.y.push(lastValue);
    trace.hovertext.push(hovertext[index]);
  });
  return { ...trace, marker: { symbol: "x", size: 10, color: getThemeColor("error") } };
}

function getPlotHeight(chart, seriesList) {
  const lineCount = Math.max(...seriesList.map((series) => wrapText(series.name, 24).split("<br>").length));
  return chart.kind === "bars" ? 56 + seriesList.length * (12 + 14 * lineCount) : 260;
}

function buildLayout(chart, seriesList) {
  const buildAxis = (title) => ({
    title: { text: escapeHtml(title), standoff: 6 },
    gridcolor: getThemeColor("border"),
    zeroline: false,
    automargin: true,
  });
  const [xaxis, yaxis] = [buildAxis(chart.x), buildAxis(chart.y)];
  const xValues = [...new Set(seriesList.flatMap((series) => series.x))].sort((a, b) => a - b);
  const selectTicks = (maxCount) => xValues.filter((_, index) => index % Math.ceil(xValues.length / maxCount) === 0);
  if (chart.kind === "bars") {
    const ticktext = seriesList.map((series) => wrapText(series.name, 24));
    Object.assign(yaxis, { tickvals: [...seriesList.keys()], ticktext, showgrid: false, ticklabelstandoff: 6 });
  } else if (chart.kind === "points") {
    xaxis.rangemode = "tozero";
  } else {
    Object.assign(yaxis, { type: "log", minorloglabels: "complete", exponentformat: "none" });
    const isHistory = chart.kind === "history";
    const tickvals = selectTicks(isHistory ? 4 : 9);
    const ticktext = tickvals.map((x) => (isHistory ? content.runs[x].replace(" ", "<br>") : `${x}`));
    Object.assign(xaxis, { type: isHistory ? "linear" : "log", tickvals, ticktext });
  }
  const limitLine = { type: "line", xref: "paper", x0: 0, x1: 1, y0: chart.limit, y1: chart.limit };
  const limitStyle = {
    line: { color: getThemeColor("muted"), dash: "dash", width: 1 },
    label: { text: "limit", textposition: "end" },
  };
  return {
    xaxis,
    yaxis,
    shapes: chart.limit === undefined ? [] : [{ ...limitLine, ...limitStyle }],
    margin: { l: 50, r: 16, t: 14, b: 40 },
    font: { color: getThemeColor("text"), family: "system-ui, sans-serif", size: 12 },
    paper_bgcolor: getThemeColor("background"),
    plot_bgcolor: getThemeColor("background"),
    showlegend: false,
    hovermode: "closest",
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
  };
}

/** Draw the chart. Plotly is slow to initialize, so it is loaded when the first plot becomes visible. */
function drawPlot(plot, chart, seriesList) {
  if (!window.Plotly) {
    appendElement(document.body, "script", { textContent: document.getElementById("plotly").textContent });
  }
  const visibleSeries = seriesList.filter((series) => !series.hidden);
  const data = visibleSeries.flatMap((series, seriesIndex) => buildTraces(chart, series, seriesIndex));
  Plotly.react(plot, data, buildLayout(chart, visibleSeries), { displayModeBar: false, responsive: true });
}

const drawCallbacks = new WeakMap();
const visibilityObserver = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    visibilityObserver.unobserve(target);
    setTimeout(() => target.isConnected && drawCallbacks.get(target)());
  }
});

function addFigure(grid, { chart, seriesList }) {
  const figure = appendElement(grid, "figure");
  const caption = appendElement(figure, "figcaption", { textContent: chart.title });
  appendElement(caption, "small", { textContent: chart.detail });
  const plot = appendElement(figure, "div", { className: "plot" });
  plot.style.height = `${getPlotHeight(chart, seriesList)}px`;
  drawCallbacks.set(plot, () => drawPlot(plot, chart, seriesList));
  visibilityObserver.observe(plot);
  if (chart.kind === "bars") return;
  const legend = appendElement(figure, "div", { className: "legend" });
  for (const series of seriesList) {
    const entry = appendElement(legend, "button", {
      ariaPressed: !series.hidden,
      className: series.regressed ? "regressed" : "",
    });
    appendElement(entry, "span", { textContent: GLYPHS[series.symbol] }).style.color = series.color;
    entry.append(series.name);
    entry.onclick = () => {
      series.hidden = !series.hidden;
      entry.ariaPressed = !series.hidden;
      drawPlot(plot, chart, seriesList);
    };
  }
}

function addPlots(section, charts) {
  for (const chart of charts) {
    addStyles(chart.series);
    if (chart.kind === "bars") chart.series.sort((a, b) => a.x[0] - b.x[0]);
  }

  function filterChart(chart) {
    const searchText = `${chart.title} ${chart.detail} ${chart.words}`;
    return { chart, seriesList: chart.series.filter((series) => matchesFilter(`${searchText} ${series.name}`)) };
  }

  const grid = appendElement(section, "div", { className: "plots" });
  const findCharts = () => charts.map(filterChart).filter(({ seriesList }) => seriesList.length);
  return paginateItems(section, grid, INITIAL_PLOT_COUNT, "plots", findCharts, (match) => addFigure(grid, match));
}

// Page initialization

const resetCallbacks = [];
content.parts.forEach((sectionData, index) => {
  const section = document.getElementById(`part${index + 1}`);
  if (sectionData.table?.lines.length) resetCallbacks.push(addTable(section, sectionData.table));
  if (sectionData.charts.length) resetCallbacks.push(addPlots(section, sectionData.charts));
});

function renderPage() {
  filterTerms = document.getElementById("filter").value.toLowerCase().split(/\s+/).filter(Boolean);
  resetCallbacks.forEach((resetView) => resetView());
}

document.getElementById("filter").addEventListener("input", renderPage);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", renderPage);
renderPage();
