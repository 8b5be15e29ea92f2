// The views of cases and ops: the problems first, then a grid of layouts by precisions for each model.

const PRECISIONS = ["fp32", ...["fp16", "bf16"].flatMap((dtype) =>
  ["O1", "O2", "O2-mastergrad"].map((level) => `${dtype}-${level}`))];
// An op's trials may all pass, and yet miss one of its known bugs.
const outcomeOf = (item) => (item.verdict === "pass" && bugsShownBy(item).length ? "known-bug" : item.verdict);
const passedWithFix = (item) => outcomeOf(item) === "pass" && bugsFixedIn(item).length > 0;
const OUTCOME_FILTERS = new Map([
  ["", ["All outcomes", () => true]],
  ["failed", ["Failed", isFailure]],
  ["inconclusive", ["Inconclusive", isInconclusive]],
  ["jump", ["Error jumped", (item) => jumpsByCase.has(item.case)]],
  ["known-bug", ["Known bug", (item) => outcomeOf(item) === "known-bug"]],
  ...SEVERITIES.map((severity) => [severity, [
    `Known bug: ${data.severities[severity]}`, (item) => bugsShownBy(item).some((bug) => bug.severity === severity),
  ]]),
  ["skip", ["Skipped", (item) => item.verdict === "skip"]],
  ["pass", ["Passed", (item) => outcomeOf(item) === "pass" && !passedWithFix(item)]],
  ["fixed", ["Passed with a fix", passedWithFix]],
]);
const ATTENTION_ROWS = 6;

function rankCount(layout) {
  const degrees = [...layout.matchAll(/(?:^|-)(?!zero|vpp)[a-z]+(\d+)/g)];
  return degrees.reduce((product, match) => product * Number(match[1]), 1);
}

// The text and the attributes of a case's chip.
function chipLook(item) {
  if (outcomeOf(item) === "known-bug") {
    const severity = bugsShownBy(item)[0]?.severity ?? "";
    return [severityLabel(severity), { class: `chip known-bug ${severity}` }];
  }
  if (item.verdict !== "pass") return [outcomeLabel(item.verdict), { class: `chip ${item.verdict}` }];
  const jumps = jumpsByCase.get(item.case) ?? [];
  const isNew = jumps.some((jump) => jump.is_new);
  const mark = isNew ? "▲" : jumps.length ? "△" : "✓";
  const hasFix = passedWithFix(item);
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
  const counts = [...groupBy(items, (item) => (passedWithFix(item) ? "with fix" : OUTCOMES[outcomeOf(item)].word))]
    .map(([word, group]) => `${group.length} ${word}`);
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

function plainList(title, items) {
  return groupCard(title, items, items.map((item) =>
    element("p", { class: "listed" }, caseChip(item), element("span", { class: "mono" }, item.case))));
}

function showGrids(items, query, isFiltered) {
  const placeOf = (item) => {
    if (item.kind === "op" && Object.keys(item.cells).length) return "ops";
    if (item.kind !== "script" && item.model && item.precision) return "models";
    return { script: "Scripts", op: "Ops without a result" }[item.kind] ?? "Other tests";
  };
  const { ops, models = [], ...lists } = Object.fromEntries(groupBy(items, placeOf));
  const byModel = [...groupBy(models, (item) => item.model)];
  byModel.sort(([a, first], [b, second]) => second.length - first.length || naturally(a, b));
  byId("grids").replaceChildren(
    ops ? opGrid(ops, query) : "",
    ...byModel.map(([model, group]) => modelGrid(model, group, isFiltered)),
    ...Object.entries(lists).map(([title, group]) => plainList(title, group)));
}

function legend(view) {
  const chip = (text, look, style = "") => element("span", { class: `chip ${look}`, style }, text);
  const group = (...children) => element("span", {}, children);
  if (view === "ops") {
    return [
      group(Object.values(OP_RESULTS).map(([label, look]) => chip(label, look))),
      group("known bug", SEVERITIES.map(severityChip)),
      group("A known bug marks every precision, whichever test found it. “Right” holds for the placements that were tried."),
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
    const [finding] = item.findings;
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

function filterCases(items) {
  const query = parseQuery(state.q);
  return { shown: items.filter((item) => matchesQuery(item, query)), explanation: explainQuery(query, items), query };
}

function showOverview() {
  const isOps = state.view === "ops";
  const items = data.cases.filter((item) => viewOf(item) === state.view);
  const { shown: matching, explanation, query } = (isOps ? filterOps : filterCases)(items);
  const outcome = OUTCOME_FILTERS.has(state.outcome) ? state.outcome : "";
  const shown = matching.filter(OUTCOME_FILTERS.get(outcome)[1]);
  const isFiltered = state.q.trim() !== "" || outcome !== "";
  byId("search").value = state.q;
  byId("search").placeholder = `Filter, such as: ${isOps ? "matmul, layernorm bf16" : "bf16 O2 master grad stage 2"}`;
  byId("outcome").value = outcome;
  byId("matches").textContent = isFiltered || !items.length ? `${shown.length} of ${items.length} ${state.view}` : "";
  byId("understood").replaceChildren(explanation);
  byId("attention").hidden = isFiltered;
  byId("applying").replaceChildren(isOps || isEmpty(query) ? "" : bugsOfFilterCard(query, matching));
  byId("any-op").replaceChildren(isOps ? bugsOfAnyOpCard() : "");
  byId("legend").replaceChildren(...legend(state.view));
  showGrids(shown, query, isFiltered);
}
