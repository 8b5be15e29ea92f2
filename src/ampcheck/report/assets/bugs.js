// Paddle's known bugs: in a chip, at the top of a case's panel, and in a view of their own.

const SEVERITY_WORDS = { "wrong-result": "wrong result", crash: "crash", slower: "slower", limitation: "limitation" };
const SEVERITIES = Object.keys(data.severities);
const bugsById = new Map(data.bugs.map((bug) => [bug.id, bug]));

// Results may name a bug that the registry has since dropped.
const bugOf = (id) => bugsById.get(id) ?? { id, title: id, severity: "" };
const worstFirst = (a, b) => (SEVERITIES.indexOf(a.severity) >>> 0) - (SEVERITIES.indexOf(b.severity) >>> 0);
const bugsShownBy = (item) =>
  distinct([...item.findings.map((finding) => finding.known_bug).filter(Boolean), ...Object.keys(item.op_bugs)])
    .map(bugOf).sort(worstFirst);
const bugsFixedIn = (item) => item.patches.filter((id) => bugsById.has(id)).map(bugOf).sort(worstFirst);
const severityLabel = (severity) => `◆ ${SEVERITY_WORDS[severity] ?? "known bug"}`;

const casesByBug = new Map();
for (const item of data.cases) {
  for (const { id } of [...bugsShownBy(item), ...bugsFixedIn(item)]) {
    if (!casesByBug.has(id)) casesByBug.set(id, []);
    casesByBug.get(id).push(item);
  }
}

const severityChip = (severity) =>
  element("span", { class: `chip known-bug ${severity}`, title: data.severities[severity] ?? "" }, severityLabel(severity));

// The registry's texts have code spans and links, and no other Markdown.
function prose(text) {
  return text.split(/(`[^`]+`|\[[^\]]+\]\([^)]+\))/).map((part, index) => {
    if (index % 2 === 0) return part;
    if (part.startsWith("`")) return element("code", {}, part.slice(1, -1));
    const [, label, target] = part.match(/\[(.*)\]\((.*)\)/);
    return target.startsWith("https://") ? element("a", { href: target }, prose(label)) : prose(label);
  });
}

const bugFact = (name, text) => text && element("p", {}, element("b", {}, `${name}: `), prose(text));

function bugCard(bug, remark, calls) {
  return element("div", { class: "bug" },
    element("p", {}, severityChip(bug.severity), " ", element("b", {}, prose(bug.title))),
    remark && element("p", { class: "warning" }, remark),
    bugFact("Effect", bug.effect),
    wrongCalls(calls),
    bugFact("Workaround", bug.workaround),
    bugsById.has(bug.id) && link(toView("bugs", { bug: bug.id }), {}, `Cause, reproducer and fix of ${bug.id}`));
}

const DEVICE_CAVEAT = "Measured on CPU ranks that emulate a CUDA build, and not on a GPU.";

function factsForPaddle(bug) {
  const others = data.releases.filter((release) => !bug.releases.includes(release));
  const releases = `In ${bug.releases.join(", ") || "none that was measured"}.${others.length ? ` Not in ${others.join(", ")}.` : ""}`;
  return [
    ["Cause", bug.cause],
    ["Fix", bug.fix],
    ["Releases", `${releases}${bug.needs && ` It needs \`${bug.needs}\`.`}`],
    ["Device", `${DEVICE_CAVEAT} ${bug.device}`.trim()],
  ];
}

function issueText(bug) {
  const block = (language, text) => {
    const fence = "`".repeat(Math.max(2, ...(text.match(/`+/g) ?? []).map((run) => run.length)) + 1);
    return `${fence}${language}\n${text.trimEnd()}\n${fence}`;
  };
  return `${[
    `## ${bug.title}`,
    `**Severity:** ${data.severities[bug.severity]}. ${bug.effect}`,
    ...[["Workaround", bug.workaround], ...factsForPaddle(bug)].map(([name, text]) => `**${name}:** ${text}`),
    "### Reproducer", "Save this as `reproducer.py`. It is plain Paddle, and fails where Paddle has the bug.",
    block("python", bug.reproducer), block("sh", bug.command),
    ...(bug.patch ? ["### Patch", block("diff", bug.patch)] : []),
  ].join("\n\n")}\n`;
}

function bugReport(bug) {
  const markdown = element("pre", { hidden: "" }, issueText(bug));
  const cases = casesByBug.get(bug.id) ?? [];
  return [
    factsForPaddle(bug).map(([name, text]) => bugFact(name, text)),
    element("p", { class: "lead" }, copyButton("Copy as Markdown for an issue", markdown)), markdown,
    element("h3", {}, "reproducer.py"), copyable(bug.reproducer, "reproducer"), copyable(bug.command),
    element("h3", {}, "Patch"), bug.patch ? copyable(bug.patch, "patch") : element("p", { class: "muted" }, "There is none."),
    cases.length > 0 && [element("h3", {}, "In this run"), element("ul", {}, cases.map((item) =>
      element("li", {}, link(toCase(item), { class: "mono" }, item.case), bugsFixedIn(item).includes(bug) && ", with the fix applied")))],
  ];
}

function bugEntry({ bug, more = [] }) {
  const isOpen = state.bug === bug.id;
  const seen = bug.is_in_this_paddle ? `${casesByBug.get(bug.id)?.length ?? "none"} in this run` : "not in this Paddle";
  return element("article", { class: "card bug-entry", "aria-current": isOpen, "data-bug": bug.id },
    element("p", {}, severityChip(bug.severity), " ",
      link({ bug: isOpen ? "" : bug.id }, { "aria-expanded": isOpen, "data-focus": bug.id }, prose(bug.title)),
      element("small", { class: "muted" }, ` ${bug.id} · ${seen}`), furtherOptions(more)),
    bugFact("Effect", bug.effect),
    bugFact("Workaround", bug.workaround),
    isOpen && bugReport(bug));
}

function allBugs() {
  const bugs = [...data.bugs].sort((a, b) => b.is_in_this_paddle - a.is_in_this_paddle || worstFirst(a, b));
  const heading = ({ bug }) => (bug.is_in_this_paddle ? "In this Paddle, worst first" : "Not in this Paddle");
  return [...groupBy(bugs.map((bug) => ({ bug })), heading)];
}

function showBugs(section) {
  const query = parseQuery(state.q);
  const cases = data.cases.filter((item) => item.kind !== "op" && matchesQuery(item, query));
  const groups = isEmpty(query) ? allBugs() : bugsByFit(query, cases);
  const listed = groups.flatMap(([, group]) => group.map(({ bug }) => bug));
  const counts = [...groupBy(listed.filter((bug) => bug.is_in_this_paddle).sort(worstFirst), (bug) => bug.severity)]
    .map(([severity, group]) => `${data.severities[severity]}: ${group.length}`);
  const opened = bugsById.get(state.bug);
  if (opened && !listed.includes(opened)) groups.unshift(["Outside the filter", [{ bug: opened }]]);
  byId("bug-search").value = state.q;
  byId("bug-matches").textContent = [`${listed.length} of ${data.bugs.length} bugs`, ...counts].join(" · ");
  byId("bug-list").replaceChildren(
    state.bug && !opened ? element("p", { class: "warning" }, `There is no known bug named ${state.bug}.`) : "",
    ...groups.flatMap(([heading, group]) => [element("h2", { class: "lead" }, heading), ...group.map(bugEntry)]));
  if (drawn.bug !== state.bug) section.querySelector('[aria-expanded="true"]')?.focus();
}
