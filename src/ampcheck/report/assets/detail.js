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

function copyable(text) {
  const block = element("pre", { class: "command" }, text);
  const button = element("button", { type: "button" }, "Copy");
  button.addEventListener("click", async () => {
    getSelection().selectAllChildren(block);
    try {
      await navigator.clipboard.writeText(text);
      button.textContent = "Copied";
    } catch {
      button.textContent = "Selected"; // browsers refuse the clipboard to pages served over http
    }
  });
  return element("div", { class: "spread" }, block, button);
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
  const words = item.kind === "case" ? wordsOf(item.case).filter(meaningOf) : [];
  return [
    item.checks_run.length + left.length > 0 && element("details", { class: "checks" },
      element("summary", {}, `Checks: ${item.checks_run.length} ran, ${left.length} did not`),
      element("p", {}, `Ran: ${item.checks_run.join(", ") || "none"}.`),
      left.length > 0 && element("p", {}, "Did not run:"), wordList(left)),
    words.length > 0 && element("details", {}, element("summary", {}, "What its name means"),
      wordList(words.map((word) => [word, meaningOf(word)]))),
  ];
}

function showCase(item) {
  const panel = byId("detail");
  for (const chart of panel.querySelectorAll(".chart")) Plotly.purge(chart);
  panel.hidden = !item;
  if (!item) return;

  const [label, look] = chipLook(item);
  const fixed = bugsFixedIn(item);
  const otherPatches = item.patches.filter((name) => !bugsById.has(name));
  const results = Object.entries(item.by_precision).map(([precision, result]) => `${precision} ${result}`);
  panel.replaceChildren(element("div", {},
    element("div", { class: "spread title" },
      element("h2", {}, item.case),
      item.seconds > 0 && element("span", { class: "muted" }, `${formatNumber(item.seconds)} s`),
      element("span", look, label),
      link({ case: "" }, { class: "muted" }, "Close")),
    item.former_names.length > 0 && element("p", { class: "muted" }, `Formerly ${item.former_names.join(", ")}`),
    item.command && copyable(item.command),
    bugsShownBy(item).map((bug) => bugCard(bug)),
    fixed.map((bug) => bugCard(bug, "This ran with the bug's fix applied. Without it, Paddle has the bug.")),
    otherPatches.length > 0 && element("p", { class: "warning" }, `Paddle was patched with ${otherPatches.join(", ")}.`),
    item.failing && element("p", { class: "warning" }, describeFailing(item.failing)),
    (jumpsByCase.get(item.case) ?? []).map((jump) => element("p", { class: "warning" }, describeJump(jump))),
    results.length > 0 && element("p", {}, results.join(" · ")),
    item.notes.map((note) => element("pre", { class: "note" }, note)),
    item.findings.map(findingBlock),
    Object.keys(item.usage).length > 0 && boundsTable(item),
    checksAndWords(item)));
  panel.scrollTop = 0;

  if (item.losses.length) drawLoss(panel, item);
  if (item.layer_errors.length) drawLayerErrors(panel, item);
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
