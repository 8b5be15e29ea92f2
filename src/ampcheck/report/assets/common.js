"use strict";
// The page's data, and what every view needs. Text enters the page only as text nodes.

const data = JSON.parse(document.getElementById("data").textContent);
const casesByName = new Map(data.cases.map((item) => [item.case, item]));
const jumpsByCase = groupBy(data.jumps, (jump) => jump.case);

const OUTCOMES = {
  pass: { mark: "✓", word: "pass" },
  fail: { mark: "✕", word: "fail" },
  error: { mark: "!", word: "error" },
  inconclusive: { mark: "?", word: "inconclusive" },
  "known-bug": { mark: "◆", word: "known bug" },
  skip: { mark: "○", word: "skip" },
};

// Lightness falls along with the hue, so the order holds for colour-blind readers and in print.
const USAGE_COLOURS = [[222, 245, 230], [176, 223, 170], [232, 208, 96], [238, 143, 66]];

const byId = (id) => document.getElementById(id);
const distinct = (values) => [...new Set(values)];
const squeezed = (text) => text.toLowerCase().replace(/[^\p{L}\p{N}]/gu, "");
const naturally = new Intl.Collator("en", { numeric: true }).compare;
const isFailure = (item) => item.verdict === "fail" || item.verdict === "error";
const isInconclusive = (item) => item.verdict === "inconclusive";
const problems = [...data.cases.filter(isFailure), ...data.cases.filter(isInconclusive)];
const outcomeLabel = (outcome) => `${OUTCOMES[outcome].mark} ${OUTCOMES[outcome].word}`;

function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

// Non-finite numbers arrive as the strings "nan", "inf" and "-inf".
const finite = (value) => (Number.isFinite(value) ? value : null);

function formatNumber(value) {
  if (!Number.isFinite(value)) return String(value ?? "");
  const size = Math.abs(value);
  const extreme = size !== 0 && (size < 1e-3 || size >= 1e5);
  return extreme ? value.toExponential(2) : String(Number(value.toPrecision(3)));
}

function formatShare(share) {
  if (!Number.isFinite(share)) return String(share ?? "");
  // Rounded away from 100%, which is where a pass ends.
  if (share !== 1 && Math.round(share * 100) === 100) {
    return `${((share < 1 ? Math.floor : Math.ceil)(share * 1000) / 10).toFixed(1)}%`;
  }
  return share < 10 ? `${Math.round(share * 100)}%` : `${formatNumber(share)}×`;
}

const formatPercent = (value) => (Number.isFinite(value) ? `${value.toFixed(1)}%` : String(value));

function usageColour(share) {
  const position = Math.min(Math.max(finite(share) ?? 0, 0), 1) * (USAGE_COLOURS.length - 1);
  const index = Math.min(Math.floor(position), USAGE_COLOURS.length - 2);
  const [from, to] = USAGE_COLOURS.slice(index);
  return `rgb(${from.map((part, i) => Math.round(part + (to[i] - part) * (position - index)))})`;
}

function bar(share, colour) {
  const width = Math.min(finite(share) ?? 1, 1) * 100;
  const filled = element("span", { style: `width:${width}%;background:${colour}` });
  return element("span", { class: "bar" }, filled);
}

function listTable(headings, rows, look = "") {
  const label = (column) => (typeof headings[column] === "string" ? { "data-label": headings[column] } : {});
  const row = (tag, cells) => element("tr", {}, cells.map((cell, column) => element(tag, label(column), cell)));
  return element("table", { class: `list ${look}` },
    element("thead", {}, row("th", headings)),
    element("tbody", {}, rows.map((cells) => row("td", cells))));
}

// Browsers refuse the clipboard to pages served over http. The text is then shown and selected.
function copyButton(label, block) {
  const button = element("button", { type: "button" }, label);
  button.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(block.textContent);
      button.textContent = "Copied";
    } catch {
      block.hidden = false;
      getSelection().selectAllChildren(block);
      button.textContent = "Selected";
    }
  });
  return button;
}

function copyable(text, look = "command") {
  const block = element("pre", { class: look }, text);
  return element("div", { class: "spread" }, block, copyButton("Copy", block));
}

function describeFinding(finding) {
  const where = [
    finding.step !== null && `step ${finding.step}`,
    finding.parameter,
    finding.ranks.length && `ranks ${finding.ranks}`,
  ].filter(Boolean).join(", ");
  const bug = finding.known_bug ? ` (known bug ${finding.known_bug})` : "";
  return `[${finding.check}/${finding.kind}] ${where && where + ": "}${finding.message}${bug}`;
}

const hint = (text, option) =>
  element("p", { class: "card muted" }, `${text} Pass `, element("code", {}, option), " to ampcheck report.");

const runName = (index) => data.runs[index].name;

function runNameAndAge(index) {
  const age = data.runs.length - 1 - index;
  return `${runName(index)} (${age === 0 ? "this run" : age === 1 ? "1 run ago" : `${age} runs ago`})`;
}

const describeJump = (jump) =>
  `The ${jump.bound} error jumped at ${runNameAndAge(jump.since)}: it rose from its usual ` +
  `${formatNumber(jump.usual)} to ${formatNumber(jump.error)}, which is ${formatShare(jump.usage)} of its bound.`;

const describeFailing = ({ since, last_good: good }) =>
  `Failing since ${runNameAndAge(since)}. ` +
  (good === null ? "No earlier run has a verdict on it." : `The last run in which it did not fail was ${runName(good)}.`);
