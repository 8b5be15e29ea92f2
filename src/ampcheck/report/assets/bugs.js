// Paddle's known bugs: in a chip, at the top of a case's panel, and in a view of their own.

const SEVERITY_WORDS = { "wrong-result": "wrong result", crash: "crash", slower: "slower", limitation: "limitation" };
const SEVERITIES = Object.keys(data.severities);
const bugsById = new Map(data.bugs.map((bug) => [bug.id, bug]));

// Results may name a bug that the registry has since dropped.
const bugOf = (id) => bugsById.get(id) ?? { id, title: id, severity: "" };
const worstFirst = (a, b) => (SEVERITIES.indexOf(a.severity) >>> 0) - (SEVERITIES.indexOf(b.severity) >>> 0);
const bugsShownBy = (item) =>
  distinct(item.findings.map((finding) => finding.known_bug).filter(Boolean)).map(bugOf).sort(worstFirst);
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

function bugCard(bug, remark) {
  return element("div", { class: "bug" },
    element("p", {}, severityChip(bug.severity), " ", element("b", {}, prose(bug.title))),
    remark && element("p", { class: "warning" }, remark),
    bugFact("Effect", bug.effect),
    bugFact("Workaround", bug.workaround),
    bugsById.has(bug.id) && link(toView("bugs", { bug: bug.id }), {}, `Cause and fix of ${bug.id}`));
}

function bugEntry(bug) {
  const cases = casesByBug.get(bug.id) ?? [];
  const isOpen = state.bug === bug.id;
  const seen = bug.is_in_this_paddle ? `${cases.length || "none"} in this run` : "not in this Paddle";
  return element("article", { class: "card bug-entry", "aria-current": isOpen },
    element("p", {}, severityChip(bug.severity), " ",
      link({ bug: isOpen ? "" : bug.id }, { "aria-expanded": isOpen, "data-focus": bug.id }, prose(bug.title)),
      element("small", { class: "muted" }, ` ${bug.id} · Paddle ${bug.versions} · ${seen}`)),
    bugFact("Effect", bug.effect),
    bugFact("Workaround", bug.workaround),
    isOpen && [
      bugFact("Cause", bug.cause),
      bugFact("Fix", bug.fix),
      cases.length > 0 && element("ul", {}, cases.map((item) =>
        element("li", {}, link(toCase(item), { class: "mono" }, item.case),
          bugsFixedIn(item).includes(bug) && ", with the fix applied"))),
    ]);
}

function showBugs(section) {
  const bugs = [...data.bugs].sort((a, b) => b.is_in_this_paddle - a.is_in_this_paddle || worstFirst(a, b));
  const counts = [...groupBy(bugs.filter((bug) => bug.is_in_this_paddle), (bug) => bug.severity)]
    .map(([severity, group]) => `${data.severities[severity]}: ${group.length}`);
  const isUnknown = state.bug && !bugsById.has(state.bug);
  section.replaceChildren(
    element("p", { class: "lead" }, `Known bugs in this Paddle, worst first. ${counts.join(" · ")}`),
    isUnknown ? element("p", { class: "warning" }, `There is no known bug named ${state.bug}.`) : "",
    ...bugs.map(bugEntry));
  section.querySelector('[aria-expanded="true"]')?.focus();
}
