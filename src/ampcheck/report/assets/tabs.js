// The views about the suite as a whole: its trends and its faults.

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

const faultsWith = (...statuses) =>
  data.scores.fault_score.faults.filter((fault) => statuses.includes(fault.status));
const caughtOfApplicable = () =>
  `${faultsWith("caught").length} of ${faultsWith("caught", "missed", "injection-crashed").length}`;

function showScores() {
  const { coverage, paddle_coverage: paddle, fault_score: faults } = data.scores;
  const tile = (name, view, figure) => link(toView(view), { class: "card" },
    element("span", { class: "muted" }, name),
    element("b", { class: figure ? "" : "muted" }, figure || "not measured"));
  byId("scores").append(
    tile(SCORE_NAMES.coverage, "project", coverage !== null && formatPercent(coverage)),
    tile(SCORE_NAMES.paddle_coverage, "paddle", paddle && formatPercent(paddle.percent)),
    tile("Faults caught", "faults", faults && caughtOfApplicable()));
}

function changesCard() {
  const row = (since, item, text) => ({ since, cells: [link(toCase(item), { class: "mono" }, item.case), text] });
  const rows = [
    ...data.cases.filter((item) => item.failing).map((item) => row(item.failing.since, item, describeFailing(item.failing))),
    ...data.jumps.map((jump) => row(jump.since, casesByName.get(jump.case), describeJump(jump))),
  ].sort((a, b) => b.since - a.since);
  return rows.length > 0 && element("div", { class: "card", id: "changes" }, element("h2", {}, "What changed, and when"),
    listTable(["Case", "Change"], rows.map(({ cells }) => cells), "stacked"));
}

function runsCard() {
  const looks = { passed: "good", failed: "bad", incomplete: "bad" };
  const rows = data.runs.map((run) => [
    element("span", { class: "mono" }, run.commit || "unknown"),
    run.started,
    element("span", { class: looks[run.status] }, run.status, !run.is_whole && run.status === "failed" && ", incomplete"),
    Object.entries(run.counts).filter(([, count]) => count).map(([outcome, count]) => `${count} ${OUTCOMES[outcome].word}`).join(", "),
    [run.paddle_version, run.paddle_commit].filter(Boolean).join(" at "),
    run.tier,
  ]);
  return element("div", { class: "card", id: "runs" }, element("h2", {}, "Runs, newest first"),
    listTable(["Commit", "Started (UTC)", "Status", "Cases", "Paddle", "Tier"], rows.reverse(), "stacked"));
}

function showTrends(section) {
  if (section.childElementCount) return;
  const runs = data.runs;
  if (runs.length < 2) {
    section.append(hint("Trends need an earlier run on this device.", "--history DIR"));
    return;
  }
  const cards = Array.from({ length: 4 }, () => element("div", { class: "card" }));
  section.append(changesCard() || "", element("div", { class: "charts" }, cards), runsCard());
  // A partial run is quick and has few failures. It is drawn as a marker, outside the lines.
  const series = (name, valueOf) => ({ name, y: runs.map((run) => (run.is_typical ? finite(valueOf(run)) : null)) });
  const holes = runs.every((run) => run.is_typical) ? [] : [{
    name: "partial run", type: "bar", yaxis: "y2", y: runs.map((run) => (run.is_typical ? null : 1)),
    marker: { color: "rgba(224, 138, 30, 0.25)" }, hoverinfo: "name",
  }];
  const draw = (card, title, traces, yaxis) => drawOverRuns(cards[card], title, [...traces, ...holes], {
    height: 270, yaxis, yaxis2: { overlaying: "y", visible: false, range: [0, 1], fixedrange: true },
  });

  draw(0, "Error: share of the bound that passing cases used", [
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
    [counts.fail + counts.error, counts.inconclusive, counts["known-bug"], counts.skip]));
  draw(3, "Cases that did not pass", [
    { ...series("failed", (run) => run.counts.fail + run.counts.error), line: { color: RED } },
    { ...series("inconclusive", (run) => run.counts.inconclusive), line: { color: "#c98a00" } },
    { ...series("known bug", (run) => run.counts["known-bug"]), line: { color: PALETTE[3] } },
    { ...series("skipped", (run) => run.counts.skip), line: { color: PALETTE[6], dash: "dot" } },
  ], { rangemode: "tozero", dtick: Math.ceil(most / 6) });
}

function showFaults(section) {
  if (section.childElementCount) return;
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
    listTable(["Fault", "Area", "Result", "Case", "Checks that fired", "Loss alone"], rows, "stacked")));
}
