// The views of cases and ops: the problems first, then a grid of layouts by precisions for each model.

const PRECISIONS = ["fp32", ...["fp16", "bf16"].flatMap((dtype) =>
  ["O1", "O2", "O2-mastergrad"].map((level) => `${dtype}-${level}`))];
const OP_RESULTS = {
  right: ["✓ right", "pass"], wrong: ["✕ wrong", "fail"], crashes: ["! crashes", "error"], unsupported: ["○ unsupported", "skip"],
};
const OUTCOME_FILTERS = new Map([
  ["", ["All outcomes", () => true]],
  ["failed", ["Failed", isFailure]],
  ["inconclusive", ["Inconclusive", isInconclusive]],
  ["jump", ["Error jumped", (item) => jumpsByCase.has(item.case)]],
  ["known-bug", ["Known bug", (item) => item.verdict === "known-bug"]],
  ...SEVERITIES.map((severity) => [severity, [
    `Known bug: ${data.severities[severity]}`, (item) => bugsShownBy(item).some((bug) => bug.severity === severity),
  ]]),
  ["skip", ["Skipped", (item) => item.verdict === "skip"]],
  ["pass", ["Passed", (item) => item.verdict === "pass"]],
]);
const ATTENTION_ROWS = 6;

function rankCount(layout) {
  const degrees = [...layout.matchAll(/(?:^|-)(?!zero|vpp)[a-z]+(\d+)/g)];
  return degrees.reduce((product, match) => product * Number(match[1]), 1);
}

// The text and the attributes of a case's chip.
function chipLook(item) {
  if (item.verdict === "known-bug") {
    const severity = bugsShownBy(item)[0]?.severity ?? "";
    return [severityLabel(severity), { class: `chip known-bug ${severity}` }];
  }
  if (item.verdict !== "pass") return [outcomeLabel(item.verdict), { class: `chip ${item.verdict}` }];
  const jumps = jumpsByCase.get(item.case) ?? [];
  const isNew = jumps.some((jump) => jump.is_new);
  const mark = isNew ? "▲" : jumps.length ? "△" : "✓";
  const hasFix = bugsFixedIn(item).length > 0;
  return [`${mark} ${formatShare(item.worst) || "pass"}${hasFix ? " with fix" : ""}`, {
    class: `chip pass${isNew ? " jump" : ""}${hasFix ? " fixed" : ""}`, style: `background:${usageColour(item.worst)}`,
  }];
}

function caseChip(item, variant, [label, look] = chipLook(item)) {
  const title = `${item.case}: ${label.slice(2)}`;
  return link(toCase(item), { ...look, title, "aria-label": title, "data-case": item.case },
    label, variant && element("small", {}, variant));
}

function groupCard(title, items, content) {
  const counts = [...groupBy(items, (item) => item.verdict)]
    .map(([outcome, group]) => `${group.length} ${OUTCOMES[outcome].word}`);
  return element("div", { class: "card model" },
    element("h2", {}, title, element("small", { class: "muted" }, counts.join(" · "))), content);
}

// A row is its heading and, for each precision, its chips, or null if nothing was tested there.
function grid(corner, precisions, rows) {
  const heading = (precision) => precision.replaceAll("-", " ").replace(/ (O\d)/, "\u00a0$1");
  const cell = (chips, column) => (chips
    ? element("td", { "data-precision": heading(precisions[column]), class: chips.length ? "" : "filtered" }, chips)
    : element("td", { class: "untested", title: "untested" }, "–"));
  return element("table", { class: `grid ${corner}s`, style: `max-width:${260 + 190 * precisions.length}px` },
    element("thead", {}, element("tr", {}, [corner, ...precisions.map(heading)].map((text) =>
      element("th", { scope: "col" }, text)))),
    element("tbody", {}, rows.map(([name, cells]) =>
      element("tr", {}, element("th", { scope: "row", class: "mono" }, name), cells.map(cell)))));
}

const inPrecisionOrder = (used) => distinct([...PRECISIONS.filter((name) => used.includes(name)), ...used]);
const cellKey = (model, layout, precision) => JSON.stringify([model, layout, precision]);
const testedCells = new Set(data.cases.map((item) => cellKey(item.model, item.layout, item.precision)));

function modelGrid(model, items, isFiltered) {
  const used = items.map((item) => item.precision);
  const precisions = inPrecisionOrder(isFiltered ? used : [...PRECISIONS, ...used]);
  const byLayout = groupBy(items, (item) => item.layout);
  const layouts = [...byLayout.keys()].sort((a, b) => rankCount(a) - rankCount(b) || naturally(a, b));
  const variant = (item) => item.case.slice(item.case.indexOf(item.precision) + item.precision.length).replace(/^-/, "");
  const chips = (layout, precision) => testedCells.has(cellKey(model, layout, precision)) && byLayout.get(layout)
    .filter((item) => item.precision === precision)
    .sort((a, b) => naturally(variant(a), variant(b)))
    .map((item) => caseChip(item, variant(item)));
  return groupCard(model, items, grid("layout", precisions, layouts.map((layout) =>
    [layout || "one rank", precisions.map((precision) => chips(layout, precision))])));
}

function opGrid(items) {
  const precisions = inPrecisionOrder(items.flatMap((item) => Object.keys(item.by_precision)));
  const chip = (item, result) => {
    const [label, look] = OP_RESULTS[result];
    if (isInconclusive(item) && result === "unsupported") return caseChip(item);
    const isKnown = item.verdict === "known-bug" && (result === "wrong" || result === "crashes");
    if (!isKnown) return caseChip(item, "", [label, { class: `chip ${look}` }]);
    const severity = result === "wrong" ? "wrong-result" : "crash";
    return caseChip(item, "", [`◆ ${result}`, { class: `chip known-bug ${severity}` }]);
  };
  const rows = [...items].sort((a, b) => naturally(a.case, b.case)).map((item) => [
    item.case.replace(/^op-/, ""),
    precisions.map((precision) => item.by_precision[precision] && [chip(item, item.by_precision[precision])]),
  ]);
  return groupCard("Ops on sharded inputs", items, grid("op", precisions, rows));
}

function plainList(title, items) {
  return groupCard(title, items, items.map((item) =>
    element("p", { class: "listed" }, caseChip(item), element("span", { class: "mono" }, item.case))));
}

function showGrids(items, isFiltered) {
  const placeOf = (item) => {
    if (item.kind === "op" && Object.keys(item.by_precision).length) return "ops";
    if (item.kind === "case" && item.model && item.precision) return "models";
    return { script: "Scripts", op: "Ops without a result" }[item.kind] ?? "Other tests";
  };
  const { ops, models = [], ...lists } = Object.fromEntries(groupBy(items, placeOf));
  const byModel = [...groupBy(models, (item) => item.model)];
  byModel.sort(([a, first], [b, second]) => second.length - first.length || naturally(a, b));
  byId("grids").replaceChildren(
    ops ? opGrid(ops) : "",
    ...byModel.map(([model, group]) => modelGrid(model, group, isFiltered)),
    ...Object.entries(lists).map(([title, group]) => plainList(title, group)));
}

function legend(view) {
  const chip = (text, look, style = "") => element("span", { class: `chip ${look}`, style }, text);
  const group = (...children) => element("span", {}, children);
  if (view === "ops") {
    return [
      group(Object.values(OP_RESULTS).map(([label, look]) => chip(label, look))),
      group("◆ a known bug explains it"),
      group("Each cell is the worst of the placements that were tried."),
    ];
  }
  return [
    group("✓ share of the bound", [0, 0.5, 1].map((share) => chip(formatShare(share), "", `background:${usageColour(share)}`))),
    group(["fail", "error", "inconclusive", "skip"].map((outcome) => chip(outcomeLabel(outcome), outcome))),
    group("known bug", SEVERITIES.map(severityChip)),
    group("▲ error jumped"), group("△ earlier"), group("– untested"),
    glossary(),
  ];
}

function showAttention() {
  const row = (mark, item, since, text) => element("p", {},
    element("span", { class: "bad" }, mark),
    link(toCase(item), { class: "mono" }, item.case),
    since && element("span", {}, since),
    element("span", { class: "muted" }, text));
  const cause = (item) => {
    const finding = item.findings.find((found) => !found.known_bug && found.inconclusive === isInconclusive(item)) ??
      item.findings[0];
    return (finding ? describeFinding(finding) : item.notes[0] ?? "").split("\n")[0];
  };
  const newJumps = groupBy(data.jumps.filter((jump) => jump.is_new), (jump) => jump.case);
  const rows = [
    ...problems.map((item) => row(OUTCOMES[item.verdict].mark, item,
      item.failing && `failing since ${runName(item.failing.since)}`, cause(item))),
    ...[...newJumps].map(([name, [jump]]) => row("▲", casesByName.get(name), "", describeJump(jump))),
  ];
  if (!rows.length) return;
  const rest = rows.splice(ATTENTION_ROWS);
  byId("attention").append(element("div", { class: "card" }, element("h2", {}, "Needs attention"), rows,
    rest.length > 0 && element("details", {}, element("summary", {}, `${rest.length} more`), rest)));
}

function showOverview() {
  const items = data.cases.filter((item) => viewOf(item) === state.view);
  const query = parseQuery(state.q);
  const outcome = OUTCOME_FILTERS.has(state.outcome) ? state.outcome : "";
  const shown = items.filter((item) => OUTCOME_FILTERS.get(outcome)[1](item) && matchesQuery(item, query));
  const isFiltered = query.words.length + query.bugs.length > 0 || outcome !== "";
  byId("search").value = state.q;
  byId("search").placeholder = `Filter, such as: ${state.view === "ops" ? "matmul" : "bf16 O2 master grad stage 2"}`;
  byId("outcome").value = outcome;
  byId("matches").textContent = isFiltered || !items.length ? `${shown.length} of ${items.length} ${state.view}` : "";
  byId("understood").replaceChildren(explainQuery(query, items));
  byId("attention").hidden = isFiltered;
  byId("legend").replaceChildren(...legend(state.view));
  showGrids(shown, isFiltered);
}
