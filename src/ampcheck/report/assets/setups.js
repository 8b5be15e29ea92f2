// Finds the known bugs that apply to a filter, whichever test found them.

const MODEL_NAMES = new Set(data.models);
const isSetupWord = (word) => meaningOf(word) !== undefined || MODEL_NAMES.has(word);

// The words with all that they imply. Degrees are dropped, and sharding stages are kept.
function withImplied(words) {
  const setup = new Set(words.map((word) => (stemOf(word) === "zero" || MODEL_NAMES.has(word) ? word : stemOf(word))));
  for (const word of setup) for (const implied of data.implied_words[word] ?? []) setup.add(implied);
  return setup;
}

const canJoin = (word, setup) => [...withImplied([word])].every((added) =>
  data.rival_words.every((rivals) => !rivals.includes(added) || rivals.every((rival) => rival === added || !setup.has(rival))));

// Returns null if the setup rules the condition out. Otherwise `more` lists what must be added to
// the setup, and `met` counts the parts of the condition that it meets already.
function fit(condition, setup) {
  if (condition.lacks) return condition.lacks.some((word) => setup.has(word)) ? null : { more: [], met: 0 };
  if (condition.has) {
    const open = condition.has.filter((word) => setup.has(word) || canJoin(word, setup));
    if (open.some((word) => setup.has(word) || setup.has(stemOf(word)))) return { more: [], met: 1 };
    return open.length ? { more: [open.map(spelled).join(" or ")], met: 0 } : null;
  }
  const parts = (condition.any ?? condition.all).map((part) => fit(part, setup));
  if (condition.any) return parts.filter(Boolean).sort((a, b) => a.more.length - b.more.length || b.met - a.met)[0] ?? null;
  if (parts.includes(null)) return null;
  return { more: distinct(parts.flatMap(({ more }) => more)), met: parts.reduce((sum, { met }) => sum + met, 0) };
}

// Returns pairs of a heading and its bugs, each as { bug, more }. A word that names no part of a
// setup must be in the bug's text. A bug that one of the `shown` cases met always applies.
function bugsByFit(query, shown = []) {
  const setup = withImplied(query.words.filter(isSetupWord));
  const others = query.words.filter((word) => !isSetupWord(word));
  const seen = new Set(shown.flatMap((item) => [...bugsShownBy(item), ...bugsFixedIn(item)]));
  const mentions = (bug, word) => (word === WITH_FIX ? bug.patch
    : squeezed([bug.id, bug.title, bug.effect, bug.cause, bug.ops].join()).includes(word));
  const groups = new Map([
    "Of this setup", "In any setup that uses the API or layer", "With further options", "Of single ops on split tensors",
    "Not in this Paddle",
  ].map((heading) => [heading, []]));
  const [own, anywhere, further, ofOps, absent] = groups.values();
  for (const bug of [...data.bugs].sort(worstFirst)) {
    if (query.bugs.length && !query.bugs.includes(bug.id)) continue;
    const found = (others.every((word) => mentions(bug, word)) && fit(bug.condition, setup)) ||
      (seen.has(bug) && { more: [], met: 1 });
    if (!found) continue;
    const group = !bug.is_in_this_paddle ? absent : bug.is_of_ops ? ofOps : found.more.length ? further : found.met ? own : anywhere;
    group.push({ bug, ...found });
  }
  further.sort((a, b) => (b.met > 0) - (a.met > 0));
  return [...groups].filter(([, group]) => group.length);
}

const furtherOptions = (more) => more.length > 0 && element("span", { class: "muted" }, ` With ${more.join(", and ")}.`);

const bugRow = ({ bug, more = [] }) => element("p", { class: "listed" }, severityChip(bug.severity),
  element("span", {}, link(toView("bugs", { bug: bug.id }), { "data-bug": bug.id }, prose(bug.title)), furtherOptions(more)));

function bugsOfAnyOpCard() {
  const bugs = data.bugs.filter((bug) => bug.is_of_any_op && bug.is_in_this_paddle).sort(worstFirst);
  return bugs.length === 0 ? "" : element("div", { class: "card" },
    element("h2", {}, "Known bugs that any op can meet", element("small", { class: "muted" }, "when Paddle reshards its inputs")),
    element("div", { class: "scrolls" }, bugs.map((bug) => bugRow({ bug }))));
}

// Green cases do not make a setup safe: a contract or a reproducer may have found its bugs.
function bugsOfFilterCard(query, shown) {
  const groups = bugsByFit(query, shown)
    .map(([heading, group]) => [heading, group.filter(({ bug }) => bug.is_in_this_paddle)])
    .filter(([, group]) => group.length);
  return groups.length === 0 ? "" : element("div", { class: "card" },
    element("h2", {}, "Known bugs that apply", element("small", { class: "muted" },
      groups.map(([heading, group]) => `${group.length} ${heading[0].toLowerCase()}${heading.slice(1)}`).join(" · "))),
    element("div", { class: "scrolls" }, groups.map(([heading, group]) =>
      element("div", { class: "bug-group" }, element("h3", {}, heading), group.map(bugRow)))));
}
