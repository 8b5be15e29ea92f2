// Parses the filter: the words of case names, in every spelling that `ampcheck run` takes.

const MEANINGS = new Map(Object.entries(data.meanings).map(([word, text]) => [word.toLowerCase(), text]));
const ALIASES = new Map(Object.entries({ ...data.aliases, sd: "dp", dy2st: "static", pir: "static" }));
// Words that the filter ignores, from ordinary sentences and from PaddleNLP's names.
const FILLER = /^(|with|and|under|in|amp|llm|auto|align|dygraph|bs\d+|[dtp]p1)$/;
const WITH_FIX = "withfix";
// What people write for a word. Two words that make one, such as "tensor fusion", need no entry.
const PHRASES = Object.entries({
  mastergrad: "master ?grad(ient)?s?",
  dp: "data ?parallel(ism)?",
  tp: "(tensor|model) ?parallel(ism)?",
  pp: "pipelines?( ?parallel(ism)?)?",
  cp: "context ?parallel(ism)?",
  sp: "sequence ?parallel(ism)?",
  zero: "sharded",
  accum: "(gradient )?accumulation",
  clip: "(gradient )?clipping",
  recompute: "recomputation",
  resume: "checkpoints?",
  static: "static graphs?",
  flashattn: "flash ?attention",
  withlora: "lora",
  [WITH_FIX]: "(with (a |the )?)?fix(es|ed)?",
}).map(([word, pattern]) => [word, new RegExp(`\\b${pattern}(?![a-z])`, "g")]);

const stemOf = (word) => (MEANINGS.has(word) ? word : word.replace(/\d+$/, ""));
const meaningOf = (word) => MEANINGS.get(stemOf(word));

function unalias(word) {
  const stem = word.replace(/\d+$/, "");
  return ALIASES.get(word) ?? (ALIASES.has(stem) ? ALIASES.get(stem) + word.slice(stem.length) : word);
}

function wordsOf(text) {
  const spaced = text.toLowerCase().replace(/[^\p{L}\p{N}]+/gu, " ");
  const words = [];
  for (const piece of PHRASES.reduce((rest, [word, phrase]) => rest.replace(phrase, word), spaced).split(" ").map(unalias)) {
    const last = words.at(-1) ?? "";
    if (piece && /^\D+$/.test(last) && meaningOf(last + piece)) words.push(words.pop() + piece);
    else words.push(piece);
  }
  return distinct(words.filter((word) => !FILLER.test(word)));
}

const isBugId = (token) => casesByBug.has(token) || bugsById.has(token);

// A known bug's id counts only as a whole: its pieces, such as "grad", would match by chance.
function parseQuery(text) {
  const tokens = text.toLowerCase().split(/[\s,]+/);
  const words = wordsOf(tokens.filter((token) => !isBugId(token)).join(" "));
  const isImplied = (word) => words.some((other) => other !== word && stemOf(other) === word);
  return { bugs: distinct(tokens.filter(isBugId)), words: words.filter((word) => !isImplied(word)) };
}

// A rerun with a bug's fix is named CASE+BUG.
const nameWithoutFix = (item) => item.case.replace(/\+([\w-]+)$/, (suffix, id) => (isBugId(id) ? "" : suffix));
const wordsByCase = new Map();

function wordsOfCase(item) {
  if (!wordsByCase.has(item)) {
    const names = [nameWithoutFix(item), item.layout, item.precision, ...item.features, ...item.former_names];
    const words = names.flatMap(wordsOf).filter((word) => word !== WITH_FIX);
    wordsByCase.set(item, distinct(bugsFixedIn(item).length ? [...words, WITH_FIX] : words));
  }
  return wordsByCase.get(item);
}

// "zero" matches any stage. A partly typed word matches every word that begins with it.
function hasWord(item, wanted) {
  const isWhole = meaningOf(wanted) !== undefined;
  return wordsOfCase(item).some((word) =>
    isWhole ? word === wanted || stemOf(word) === wanted : word.startsWith(wanted));
}

const isEmpty = ({ bugs, words }) => bugs.length + words.length === 0;
const matchesQuery = (item, { bugs, words }) =>
  bugs.every((id) => casesByBug.get(id)?.includes(item)) && words.every((word) => hasWord(item, word));

const spelled = (word) => word.replace(/^o(?=\d$)/, "O");

function wordList(pairs) {
  return element("dl", { class: "words" }, pairs.map(([word, text]) =>
    element("div", {}, element("dt", { class: "mono" }, spelled(word)), element("dd", {}, text))));
}

function explainQuery({ bugs, words }, items) {
  const explain = (word) => (items.some((item) => hasWord(item, word))
    ? meaningOf(word)
    : element("span", { class: "bad" }, meaningOf(word) ? "nothing here has this word" : "not a word of any name"));
  return wordList([
    ...bugs.map((id) => [id, bugOf(id).title]),
    ...words.map((word) => [word, explain(word)]).filter(([, text]) => text),
  ]);
}

function glossary() {
  const others = (word) => Object.keys(data.aliases).filter((alias) => data.aliases[alias] === word);
  return element("details", { id: "glossary" }, element("summary", {}, "What the words mean"),
    wordList([...MEANINGS].map(([word, text]) =>
      [word, others(word).length ? `${text}. Also written ${others(word).join(", ")}.` : text])));
}
