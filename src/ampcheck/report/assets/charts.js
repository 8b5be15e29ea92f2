// Every chart, drawn with Plotly.

const PALETTE = ["#2f6fd0", "#e08a1e", "#1d9a74", "#b560a8", "#4fa9d6", "#a08a2a", "#7d8794"];
const RED = "#d23b47";
const BAND = "rgba(29, 154, 116, 0.18)";

// Plotly reads a few HTML tags in labels, links among them.
const plainLabel = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");
const indices = (values) => values.map((_, index) => index);

// Whole decades around the values, so that the axis always has two labels and noise looks small.
function logAxis(values) {
  const powers = values.filter((value) => value > 0).map(Math.log10);
  if (!powers.length) return {};
  const [low, high] = [Math.floor(Math.min(...powers)), Math.floor(Math.max(...powers)) + 1];
  const dtick = Math.ceil((high - low) / 5);
  return { type: "log", exponentformat: "e", range: [low - 0.1, high + 0.1], dtick };
}

function drawChart(parent, title, traces, { xaxis, yaxis, ...layout } = {}) {
  const node = element("div", { class: "chart", role: "img", "aria-label": title });
  parent.append(element("h3", {}, title), node);
  // Touching a chart scrolls the page. page.css colours text and lines, so they follow the theme.
  const fixedrange = matchMedia("(pointer: coarse), (max-width: 700px)").matches;
  const axis = { automargin: true, ticklabelstandoff: 4, fixedrange };
  node.style.height = `${layout.height ?? 200}px`;
  return Plotly.newPlot(node, traces, {
    margin: { l: 52, r: 12, t: 8, b: 28 },
    font: { family: getComputedStyle(document.body).fontFamily, size: 11 },
    dragmode: fixedrange ? false : "zoom",
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    colorway: PALETTE,
    hovermode: "x unified",
    hoverlabel: { namelength: -1 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
    xaxis: { ...axis, ...xaxis },
    yaxis: { ...axis, ...yaxis },
    ...layout,
  }, { responsive: true, displayModeBar: false });
}

function bandAround(centre, band, showlegend) {
  const edge = (sign) => centre.map((value, step) =>
    value === null || finite(band[step]) === null ? null : value + sign * band[step]);
  const common = { mode: "lines", line: { width: 0 }, hoverinfo: "skip", name: "allowed band" };
  if (!band.length) return [];
  return [
    { ...common, y: edge(-1), showlegend: false },
    { ...common, y: edge(1), showlegend, fill: "tonexty", fillcolor: BAND },
  ];
}

const crosses = (name, x, y) =>
  x.length ? [{ name, x, y, mode: "markers", marker: { symbol: "x", color: RED, size: 8 } }] : [];

// The band is too thin to see around a falling curve, so a second chart shows the difference.
function drawLoss(parent, item) {
  const losses = item.losses.map(finite);
  const baseline = item.baseline_losses.map(finite);
  const broken = indices(losses).filter((step) => losses[step] === null);
  const xaxis = { title: { text: "step", standoff: 2 } };
  const own = { name: "this case", mode: "lines+markers", line: { color: PALETTE[0] }, marker: { size: 4 } };
  drawChart(parent, baseline.length ? "Loss against fp32" : "Loss", [
    ...bandAround(baseline, item.loss_band, true),
    { ...own, y: losses },
    { name: "fp32 baseline", y: baseline, mode: "lines", line: { color: PALETTE[1], dash: "dot" } },
    ...crosses("NaN or infinite", broken, broken.map((step) => baseline[step] ?? 0)),
  ], { xaxis });
  if (!baseline.length) return;
  const gaps = losses.map((loss, step) =>
    loss === null || finite(baseline[step]) === null ? null : loss - baseline[step]);
  const outside = indices(gaps).filter((step) => Math.abs(gaps[step]) > item.loss_band[step]);
  drawChart(parent, "Difference from fp32, and the allowed band", [
    ...bandAround(baseline.map(() => 0), item.loss_band, false),
    { ...own, y: gaps },
    ...crosses("out of bounds", outside, outside.map((step) => gaps[step])),
  ], { xaxis, yaxis: { exponentformat: "e" }, height: 140, showlegend: false });
}

// A row is a name, its error, and whether it is blamed. An error that is not finite is the longest bar.
function drawErrorBars(parent, title, rows) {
  const largest = Math.max(0, ...rows.map(({ error }) => error).filter(Number.isFinite)) || 1;
  const room = Math.max(Math.floor(parent.clientWidth / 13), 20);
  const label = ({ name }) => plainLabel(name.length > room ? `…${name.slice(1 - room)}` : name);
  drawChart(parent, title, [{
    type: "bar",
    orientation: "h",
    x: rows.map(({ error }) => finite(error) ?? 2 * largest),
    y: indices(rows),
    text: rows.map(({ error }) => (finite(error) === null ? error : "")),
    constraintext: "none",
    textfont: { size: 11 },
    hovertext: rows.map(({ name, error, remark = "" }) => `${plainLabel(name)}: ${formatNumber(error)}${remark}`),
    hoverinfo: "text",
    marker: { color: rows.map(({ isBlamed }) => (isBlamed ? RED : PALETTE[0])) },
  }], {
    height: 44 + 14 * rows.length,
    hovermode: "y",
    xaxis: { exponentformat: "e", rangemode: "tozero" },
    yaxis: {
      range: [rows.length - 0.5, -0.5], tickvals: indices(rows), ticktext: rows.map(label),
      tickfont: { size: 10 }, showgrid: false, zeroline: false,
    },
  });
}

function drawGradientErrors(parent, item) {
  const blamed = new Set(item.findings.map((finding) => finding.parameter));
  drawErrorBars(parent, "Gradient error by layer, relative to fp32", item.layer_errors.map(([name, error]) =>
    ({ name, error, isBlamed: blamed.has(name) || finite(error) === null })));
}

// Later layers inherit the culprit's error, so only the culprit is marked.
function drawLayerErrors(parent, { layers, culprit }) {
  const when = culprit ? ` at step ${culprit.step}` : "";
  drawErrorBars(parent, `Error of each layer's output${when}, relative to fp32`, layers.map(({ layer, total, own }) => {
    const isBlamed = layer === culprit?.layer;
    const name = `${layer || "(top level)"}${isBlamed ? " ◀ culprit" : ""}`;
    return { name, error: total, isBlamed, remark: `; in its own ops: ${formatNumber(own)}` };
  }));
}

function drawLossScale(parent, item) {
  const scales = item.loss_scales.map(finite);
  const levels = [...new Set(scales.filter((scale) => scale > 0))].sort((a, b) => a - b);
  const ticks = levels.filter((_, i) => i % Math.ceil(levels.length / 4) === 0);
  drawChart(parent, "Loss scale", [
    { name: "scale", y: scales, mode: "lines+markers", line: { shape: "hv" }, marker: { size: 4 } },
  ], {
    height: 130,
    xaxis: { title: { text: "step", standoff: 2 } },
    yaxis: { type: "log", tickvals: ticks, ticktext: ticks.map(String) },
  });
}

// Runs are evenly spaced, oldest first. `marks` are pairs of a run's index and a label.
function drawOverRuns(parent, title, traces, layout = {}, marks = []) {
  const runs = data.runs;
  const labels = runs.map((run, index) => plainLabel(
    `${index + 1}. ${run.name}, Paddle ${run.paddle_version}, ${run.is_whole ? "" : "incomplete, "}${run.size} cases`));
  const stride = Math.ceil(runs.length / (parent.clientWidth < 420 ? 3 : 5));
  const ticks = indices(runs).filter((index) => (runs.length - 1 - index) % stride === 0);
  const look = { x: labels, mode: "lines+markers", connectgaps: true, marker: { size: runs.length > 80 ? 3 : 5 } };
  drawChart(parent, title, traces.map((trace) => ({ ...look, ...trace, name: plainLabel(trace.name) })), {
    showlegend: true,
    xaxis: {
      type: "category", categoryorder: "array", categoryarray: labels, showgrid: false,
      tickvals: ticks.map((index) => labels[index]),
      ticktext: ticks.map((index) => plainLabel(runs[index].commit || runs[index].started)),
    },
    // Their labels are in the legend, where they cover no line.
    shapes: marks.map(([x, name], index) => ({
      type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: { color: RED, width: 1, dash: "dot" },
      name, showlegend: index === 0,
    })),
    ...layout,
  });
}

// The inverse of page.py's _pack: a bfloat16 is the upper half of a float32.
function unpack(text) {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  const words = Uint32Array.from(new Uint16Array(bytes.buffer), (half) => half << 16);
  return Array.from(new Float32Array(words.buffer), (value) => finite(Number(value.toPrecision(3))));
}

function drawCaseHistory(parent, item) {
  const { errors, seconds, outcomes } = item.history;
  const marks = item.failing
    ? [[item.failing.since, "failing since"]]
    : distinct((jumpsByCase.get(item.case) ?? []).map((jump) => jump.since)).map((run) => [run, "jumped"]);
  const times = unpack(seconds);
  const traces = Object.entries(errors).map(([name, packed]) => ({ name, y: unpack(packed) }));
  const yaxis = logAxis(traces.flatMap((trace) => trace.y));
  if (traces.length) drawOverRuns(parent, "Error over runs", traces, { yaxis, height: 230 }, marks);
  const failures = times.map((time, run) => ("fe".includes(outcomes[run]) ? time ?? 0 : null));
  drawOverRuns(parent, "Time over runs", [
    { name: "seconds", y: times },
    { name: "failed", y: failures, mode: "markers", marker: { symbol: "x", color: RED, size: 8 } },
  ], { height: 160, yaxis: { rangemode: "tozero" } });
}
