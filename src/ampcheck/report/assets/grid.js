// The opening view: what needs attention, then layout by precision for each model.

const PRECISIONS = ["fp32", ...["fp16", "bf16"].flatMap((dtype) =>
  ["O1", "O2", "O2-mastergrad"].map((level) => `${dtype}-${level}`))];
const ATTENTION_ROWS = 6;
const chipsByName = new Map();

const naturally = new Intl.Collator("en", { numeric: true }).compare;
const distinct = (values) => [...new Set(values)];

function rankCount(layout) {
  const degrees = [...layout.matchAll(/(?:^|-)(?!zero|vpp)[a-z]+(\d+)/g)];
  return degrees.reduce((product, match) => product * Number(match[1]), 1);
}

function chipLabel(item) {
  if (item.verdict !== "pass") return outcomeLabel(item.verdict);
  return `${jumpsByCase.has(item.case) ? "▲" : "✓"} ${formatShare(item.worst) || "pass"}`;
}

function caseChip(item) {
  const jumped = jumpsByCase.has(item.case);
  const share = item.worst === null ? "" : `, used ${formatShare(item.worst)} of its tolerance`;
  const title = `${item.case}: ${OUTCOMES[item.verdict].word}${share}${jumped ? ", error jumped" : ""}`;
  // A case that does not say where it belongs in the grid is told apart by its name.
  const variant = item.model ? item.features.join("-") : item.case;
  const chip = element("a",
    { class: `chip ${item.verdict}${jumped ? " jump" : ""}`, href: caseLink(item.case), title, "aria-label": title },
    chipLabel(item), variant && element("small", {}, variant));
  if (item.verdict === "pass") chip.style.background = usageColour(item.worst);
  chipsByName.set(item.case, chip);
  return chip;
}

function modelGrid(model, items, precisions) {
  const byLayout = groupBy(items, (item) => item.layout);
  const layouts = [...byLayout.keys()].sort((a, b) => rankCount(a) - rankCount(b) || naturally(a, b));
  const rows = layouts.map((layout) => {
    const byPrecision = groupBy(byLayout.get(layout), (item) => item.precision);
    const cells = precisions.map((precision) => {
      const here = byPrecision.get(precision);
      if (!here) return element("td", { class: "untested", title: "untested" }, "–");
      here.sort((a, b) => naturally(a.features.join("-"), b.features.join("-")));
      return element("td", {}, here.map(caseChip));
    });
    return element("tr", {}, element("th", { scope: "row", class: "mono" }, layout || "one rank"), cells);
  });
  const headings = ["layout", ...precisions].map((text) =>
    element("th", { scope: "col" }, text.replaceAll("-", " ").replace(/ (O\d)/, "\u00a0$1")));
  const counts = [...groupBy(items, (item) => item.verdict)]
    .map(([outcome, group]) => `${group.length} ${OUTCOMES[outcome].word}`);
  return element("div", { class: "card model" },
    element("h2", {}, model || "other", element("small", { class: "muted" }, counts.join(" · "))),
    element("table", { class: "grid" },
      element("thead", {}, element("tr", {}, headings)), element("tbody", {}, rows)));
}

function showGrids() {
  const precisions = distinct([...PRECISIONS, ...data.cases.map((item) => item.precision)]);
  const models = [...groupBy(data.cases, (item) => item.model)];
  models.sort(([a, first], [b, second]) => second.length - first.length || naturally(a, b));
  byId("grids").append(...models.map(([model, items]) => modelGrid(model, items, precisions)));
}

function showLegend() {
  const shade = (share) =>
    element("span", { class: "chip", style: `background:${usageColour(share)}` }, formatShare(share));
  byId("legend").append(
    element("span", {}, "✓ tolerance used", [0, 0.33, 0.67, 1].map(shade)),
    element("span", {}, ["fail", "error", "known-bug", "skip"].map((outcome) =>
      element("span", { class: `chip ${outcome}` }, outcomeLabel(outcome)))),
    element("span", {}, "▲ error jumped"),
    element("span", {}, "– untested"));
}

function showAttention() {
  const row = (mark, name, text) => element("p", {},
    element("span", { class: "bad" }, mark),
    element("a", { href: caseLink(name), class: "mono" }, name),
    element("span", { class: "muted" }, text));
  const cause = (item) => {
    const finding = item.findings.find((found) => !found.known_bug) ?? item.findings[0];
    return finding ? describeFinding(finding) : item.notes[0];
  };
  const rows = [
    ...data.cases.filter(isFailure).map((item) => row(OUTCOMES[item.verdict].mark, item.case, cause(item))),
    ...[...jumpsByCase].map(([name, jumps]) => row("▲", name, describeJump(jumps[0]))),
  ];
  if (!rows.length) return;
  const rest = rows.splice(ATTENTION_ROWS);
  byId("attention").append(element("div", { class: "card" }, element("h2", {}, "Needs attention"), rows,
    rest.length > 0 && element("details", {}, element("summary", {}, `${rest.length} more`), rest)));
}

// As forgiving as the command line, and it takes PaddleNLP's names too.
function searchWords(text) {
  return text.toLowerCase()
    .replace(/\bfloat(16|32)/g, "fp$1").replace(/bfloat16/g, "bf16")
    .split(/[-_\s]+/)
    .map((word) => word.replace(/^mp(?=\d)/, "tp").replace(/^sd(?=\d)/, "dp").replace(/^(dy2st|pir)$/, "static"))
    .filter((word) => !/^(|llm|auto|align|dygraph|bs\d+|[dtp]p1)$/.test(word));
}

function applyFilters() {
  const wanted = searchWords(byId("search").value);
  const outcomes = byId("outcome").value.split(" ").filter(Boolean);
  let matches = 0;
  for (const item of data.cases) {
    item.words ??= [item.case, ...item.former_names, ...item.findings.map((found) => found.known_bug ?? "")]
      .flatMap(searchWords);
    const kinds = jumpsByCase.has(item.case) ? [item.verdict, "jump"] : [item.verdict];
    const shown = (!outcomes.length || kinds.some((kind) => outcomes.includes(kind))) &&
      wanted.every((start) => item.words.some((word) => word.startsWith(start)));
    chipsByName.get(item.case).hidden = !shown;
    matches += shown;
  }
  for (const group of document.querySelectorAll(".model, .grid tbody tr")) {
    group.hidden = !group.querySelector(".chip:not([hidden])");
  }
  const filtered = wanted.length || outcomes.length;
  byId("matches").textContent = filtered ? `${matches} of ${data.cases.length} cases` : "";
}
