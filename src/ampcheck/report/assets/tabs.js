// The views about the suite as a whole: trends, Paddle's coverage and the faults.

const SCORE_NAMES = {
  coverage: "Project coverage",
  paddle_coverage: "Paddle coverage",
  fault_score: "Fault score",
};
const FAULT_STATUSES = {
  missed: ["✕ missed", "bad"],
  "injection-crashed": ["! injection crashed", "bad"],
  caught: ["✓ caught", "good"],
  "not-applicable": ["○ not applicable", "muted"],
};

const hint = (text, option) =>
  element("p", { class: "card muted" }, `${text} Pass `, element("code", {}, option), " to ampcheck report.");
const faultsWith = (...statuses) =>
  data.scores.fault_score.faults.filter((fault) => statuses.includes(fault.status));
const caughtOfApplicable = () =>
  `${faultsWith("caught").length} of ${faultsWith("caught", "missed", "injection-crashed").length}`;

function showScores() {
  const { coverage, paddle_coverage: paddle, fault_score: faults } = data.scores;
  const tile = (name, view, figure) => element("a", { class: "card", href: `#view=${view}` },
    element("span", { class: "muted" }, name),
    element("b", { class: figure ? "" : "muted" }, figure || "not measured"));
  byId("scores").append(
    tile(SCORE_NAMES.coverage, "trends", coverage !== null && formatPercent(coverage)),
    tile(SCORE_NAMES.paddle_coverage, "paddle", paddle && formatPercent(paddle.percent)),
    tile("Faults caught", "faults", faults && caughtOfApplicable()));
}

function showTrends(section) {
  const runs = data.runs;
  if (runs.length < 2) {
    section.append(hint("Trends need an earlier run on this device.", "--history DIR"));
    return;
  }
  const cards = Array.from({ length: 4 }, () => element("div", { class: "card" }));
  section.append(element("div", { class: "charts" }, cards));
  const series = (name, valueOf) => ({ name, y: runs.map((run) => finite(valueOf(run))) });
  const draw = (card, title, traces, yaxis) =>
    drawOverRuns(cards[card], title, traces, { height: 270, yaxis });

  draw(0, "Error: share of the tolerance that passing cases used", [
    series("closest case", (run) => run.max_usage),
    series("median case", (run) => run.median_usage),
  ], { tickformat: ".0%", rangemode: "tozero" });
  // Tiers hold different cases, so their times are separate lines.
  draw(1, "Time: seconds for the run, shards added up", distinct(runs.map((run) => run.tier)).map((tier) =>
    series(tier ? `tier ${tier}` : "no tier", (run) => (run.tier === tier ? run.seconds : null))),
  { rangemode: "tozero" });
  const scores = Object.entries(SCORE_NAMES).map(([key, name]) => series(name, (run) => run.scores[key]));
  if (scores.some((trace) => trace.y.some(Number.isFinite))) {
    draw(2, "Coverage and fault score", scores, { ticksuffix: "%" });
  } else {
    cards[2].replaceWith(hint("No run has a coverage figure.", "--coverage coverage.xml"));
  }
  const most = Math.max(1, ...runs.flatMap(({ counts }) =>
    [counts.fail + counts.error, counts["known-bug"], counts.skip]));
  draw(3, "Cases that did not pass", [
    { ...series("failed", (run) => run.counts.fail + run.counts.error), line: { color: RED } },
    { ...series("known bug", (run) => run.counts["known-bug"]), line: { color: PALETTE[3] } },
    { ...series("skipped", (run) => run.counts.skip), line: { color: PALETTE[6], dash: "dot" } },
  ], { rangemode: "tozero", dtick: Math.ceil(most / 6) });
}

function showPaddleCoverage(section) {
  const coverage = data.scores.paddle_coverage;
  if (!coverage) {
    section.append(hint("Paddle's coverage was not measured.", "--paddle-coverage FILE"));
    return;
  }
  const unreached = (file) => file.statements - file.covered;
  const rows = [...coverage.files].sort((a, b) => unreached(b) - unreached(a)).map((file) => [
    element("span", { class: "mono" }, file.path),
    [bar(file.percent / 100, PALETTE[0]), formatPercent(file.percent)],
    `${file.covered} of ${file.statements}`,
    file.unreached_functions.length > 0 && element("details", {},
      element("summary", {}, file.unreached_functions.length),
      element("ul", { class: "mono" }, file.unreached_functions.map((name) => element("li", {}, name)))),
  ]);
  section.append(element("div", { class: "card" },
    element("h2", {}, `The suite runs ${formatPercent(coverage.percent)} of Paddle's AMP and auto-parallel source`),
    element("p", { class: "muted" }, "Files with the most unreached statements come first."),
    listTable(["File", "Coverage", "Statements run", "Unreached functions"], rows)));
}

function showFaults(section) {
  if (!data.scores.fault_score) {
    section.append(hint("The fault score was not measured.", "--fault-score FILE"));
    return;
  }
  const rows = Object.entries(FAULT_STATUSES).flatMap(([status, [label, look]]) =>
    faultsWith(status).map((fault) => [
      element("span", { class: "mono" }, fault.name),
      fault.area,
      element("span", { class: look }, label),
      element("span", { class: "mono" }, fault.case),
      fault.checks.join(", "),
      status === "caught" && fault.loss_alone !== null && (fault.loss_alone ? "yes" : "no"),
    ]));
  const byLoss = faultsWith("caught").filter((fault) => fault.loss_alone).length;
  section.append(element("div", { class: "card" },
    element("h2", {}, `The suite caught ${caughtOfApplicable()} injected faults`),
    element("p", { class: "muted" }, `The loss curve alone would have caught ${byLoss}.`),
    listTable(["Fault", "Area", "Result", "Case", "Checks that fired", "Loss alone"], rows)));
}
