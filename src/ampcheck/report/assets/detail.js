// The panel that shows one case.

function boundsTable(item) {
  const names = distinct([...Object.keys(item.usage), ...Object.keys(item.errors)]);
  const columns = [["Error", item.errors], ["Floor", item.floors], ["Bound", item.bounds]]
    .filter(([, values]) => Object.keys(values).length);
  const rows = names.map((name) => {
    const share = item.usage[name];
    const within = Number.isFinite(share) && share <= 1;
    return [name, ...columns.map(([, values]) => formatNumber(values[name] ?? "–")), share !== undefined && [
      bar(share, within ? usageColour(Math.max(share, 0.33)) : RED),
      element("span", { class: within ? "" : "bad" }, formatShare(share)),
    ]];
  });
  return [
    listTable(["Measure", ...columns.map(([heading]) => heading), "Share used"], rows, "bounds"),
    Object.keys(item.floors).length > 0 && element("p", { class: "muted small" },
      "The floor is how far fp32 itself moves under noise of one half-precision rounding."),
  ];
}

function cureCard({ change, lines, half_share: share, rejected }) {
  const tried = Object.entries(rejected);
  return element("div", { class: "cure" },
    element("p", {}, element("b", {}, change ? `Cure: ${change}.` : "No cure was proved."),
      change && ` With it a rerun passed every check, and ${formatShare(share)} of the matmul and convolution work stays in half precision.`),
    lines && copyable(lines, "cure-lines"),
    tried.length > 0 && element("details", {}, element("summary", {}, `Changes that did not help: ${tried.length}`), wordList(tried)));
}

function findingBlock(finding) {
  const figures = ["error", "floor", "bound"].filter((name) => name in finding.facts)
    .map((name) => `${name} ${formatNumber(finding.facts[name])}`);
  const look = finding.known_bug ? " explained" : finding.inconclusive ? " inconclusive" : "";
  return element("pre", { class: `finding${look}` },
    describeFinding(finding), figures.length > 0 && element("b", {}, `\n${figures.join(" · ")}`));
}

function checksAndWords(item) {
  const left = Object.entries(item.not_checked);
  const words = item.model && item.kind !== "script" ? wordsOf(nameWithoutFix(item)).filter(meaningOf) : [];
  return [
    item.checks_run.length + left.length > 0 && element("details", { class: "checks" },
      element("summary", {}, `Checks: ${item.checks_run.length} ran, ${left.length} did not`),
      element("p", {}, `Ran: ${item.checks_run.join(", ") || "none"}.`),
      left.length > 0 && element("p", {}, "Did not run:"), wordList(left)),
    words.length > 0 && element("details", {}, element("summary", {}, "What its name means"),
      wordList(words.map((word) => [word, meaningOf(word)]))),
  ];
}

// A failure comes first: its finding, its place, and what to do. Where nothing failed, bugs do.
function caseParts(item) {
  const hasFailed = problems.includes(item);
  const leading = item.findings.slice(0, hasFailed ? item.leading_count : 0);
  const notes = (texts) => texts.map((note) => element("pre", { class: "note" }, note));
  const warning = (text) => element("p", { class: "warning" }, text);
  const otherPatches = item.patches.filter((name) => !bugsById.has(name));
  return [
    leading.map(findingBlock),
    hasFailed && notes(item.notes),
    item.cure && cureCard(item.cure),
    item.command && copyable(item.command),
    item.failing && warning(describeFailing(item.failing)),
    otherPatches.length > 0 && warning(`Paddle was patched with ${otherPatches.join(", ")}.`),
    (jumpsByCase.get(item.case) ?? []).map((jump) => warning(describeJump(jump))),
    opResults(item),
    item.findings.slice(leading.length).filter((finding) => !finding.known_bug).map(findingBlock),
    bugsShownBy(item).map((bug) => bugCard(bug, "", item.op_bugs[bug.id])),
    bugsFixedIn(item).map((bug) => bugCard(bug, "This ran with the bug's fix applied. Without it, Paddle has the bug.")),
    item.findings.slice(leading.length).filter((finding) => finding.known_bug).map(findingBlock),
    notes(hasFailed ? item.remarks : [...item.notes, ...item.remarks]),
    item.former_names.length > 0 && element("p", { class: "muted" }, `Formerly ${item.former_names.join(", ")}`),
    Object.keys(item.usage).length > 0 && boundsTable(item),
    checksAndWords(item),
  ];
}

function showCase(item) {
  const panel = byId("detail");
  for (const chart of panel.querySelectorAll(".chart")) Plotly.purge(chart);
  panel.hidden = !item;
  if (!item) return;

  const [label, look] = chipLook(item);
  panel.replaceChildren(element("div", {},
    element("div", { class: "spread title" },
      element("h2", {}, item.case),
      item.seconds > 0 && element("span", { class: "muted" }, `${formatNumber(item.seconds)} s`),
      element("span", look, label),
      link({ case: "" }, { class: "muted" }, "Close")),
    caseParts(item)));
  panel.scrollTop = 0;

  if (item.layers.length) drawLayerErrors(panel, item);
  if (item.losses.length) drawLoss(panel, item);
  if (item.layer_errors.length) drawGradientErrors(panel, item);
  if (item.loss_scales.length) drawLossScale(panel, item);
  if (item.history) drawCaseHistory(panel, item);
  if (item.log_dir) {
    const where = item.log_dir.startsWith("runs/") ? ", in the results folder" : "";
    panel.append(element("h3", {}, `Logs of the ranks${where}`), element("pre", { class: "logs" }, item.log_dir));
  }
}

function mostInterestingCase() {
  const passed = data.cases.filter((item) => item.verdict === "pass" && item.losses.length);
  return problems[0] ?? casesByName.get(data.jumps.find((jump) => jump.is_new)?.case) ??
    passed.sort((a, b) => finite(b.worst) - finite(a.worst))[0];
}
