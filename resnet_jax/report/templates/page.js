"use strict";

// Plotly reads some HTML in its labels, and names must stay text.
const text = (name) => name.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");

function trace(figure, series) {
  const color = series.colour;
  const labels = series.labels.map((index) => text(figure.labels[index]));
  const common = { name: text(series.name), x: series.x, y: series.y };
  if (series.style === "bars") {
    return { ...common, type: "bar", orientation: "h", marker: { color }, hoverinfo: "x+name" };
  }
  if (series.style === "spans") {
    const hover = (i) => `${labels[i]}<br>${(1000 * (series.x_end[i] - series.x[i])).toFixed(1)} µs`;
    return {
      ...common,
      mode: "lines",
      line: { color, width: 16, simplify: false },
      x: series.x.flatMap((start, i) => [start, series.x_end[i], null]),
      y: series.y.flatMap((row) => [row, row, null]),
      text: series.x.flatMap((_, i) => [hover(i), hover(i), ""]),
      hoverinfo: "text",
    };
  }
  const isLine = series.style === "line" || series.style === "dashes";
  const dotted = series.x.length <= 30 && !figure.logarithmic && !figure.square;
  return {
    ...common,
    mode: !isLine ? "markers" : dotted ? "lines+markers" : "lines",
    line: { color, dash: series.style === "dashes" ? "dash" : "solid" },
    marker: { color, size: isLine || figure.square ? 5 : 9, opacity: 0.75, symbol: series.style === "crosses" ? "x" : "circle" },
    text: labels,
  };
}

function draw(figure) {
  const decades = (side) => {
    const values = figure.series.flatMap((series) => series[side]).filter((value) => value > 0);
    return Math.log10(values.reduce((a, b) => Math.max(a, b), 0) / values.reduce((a, b) => Math.min(a, b), Infinity));
  };
  const isLog = (side) => figure.logarithmic && !(side === "x" && figure.linear_x);
  const axis = (title, side) => ({
    title: { text: text(title) },
    type: isLog(side) ? "log" : "linear",
    automargin: true,
    zeroline: false,
    range: figure.fractions ? [-0.02, 1.02] : undefined,
    exponentformat: "none",
    minorloglabels: "complete",
    dtick: isLog(side) && decades(side) >= 1 && decades(side) <= 4 ? "D2" : undefined,
  });
  const rows = figure.rows.length;
  const named = {
    tickvals: figure.rows.map((_, index) => index),
    ticktext: figure.rows.map((row) => text(row) + " "),
    range: [rows - 0.4, -0.6],
    fixedrange: true,
    showgrid: false,
  };
  const bars = figure.series.filter((series) => series.style === "bars").length;
  const layout = {
    height: rows ? 130 + Math.max(26, 11 * bars) * rows : figure.logarithmic ? 440 : figure.square ? 540 : 300,
    margin: { l: 10, r: 10, t: 30, b: 10 },
    xaxis: axis(figure.x_title, "x"),
    yaxis: { ...axis(figure.y_title, "y"), ...(rows ? named : figure.square ? {} : { rangemode: "tozero" }) },
    showlegend: true,
    legend: { orientation: "h", x: 0, ...(figure.square ? { y: -0.16, yanchor: "top" } : { y: 1, yanchor: "bottom" }) },
    hovermode: "closest",
    hoverlabel: { namelength: -1 },
  };
  const traces = figure.series.map((series) => trace(figure, series));
  const config = { responsive: true, displaylogo: false, modeBarButtons: [["zoom2d", "pan2d", "resetScale2d"]] };
  return Plotly.newPlot(`figure-${figure.key}`, traces, layout, config);
}

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const isNumber = heading.classList.contains("number");
  const before = heading.getAttribute("aria-sort");
  const sign = (before ? before === "ascending" : isNumber) ? -1 : 1;
  for (const other of heading.parentNode.children) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const cell = (row) => row.cells[heading.cellIndex];
  const order = isNumber
    ? (a, b) => (Number(cell(a).dataset.value) || 0) - (Number(cell(b).dataset.value) || 0)
    : (a, b) => cell(a).textContent.localeCompare(cell(b).textContent, "en", { numeric: true });
  body.append(...[...body.rows].sort((a, b) => sign * order(a, b)));
}

for (const heading of document.querySelectorAll("thead th")) heading.onclick = () => sortBy(heading);
const figures = JSON.parse(document.getElementById("figures").textContent);
Promise.all(figures.map(draw)).then(() => document.body.classList.add("drawn"));
