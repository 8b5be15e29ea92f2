// Parses the filter: the words of case names, in every spelling that `ampcheck run` takes.

const MEANINGS = new Map(Object.entries(data.meanings).map(([word, text]) => [word.toLowerCase(), text]));
const ALIASES = new Map(Object.entries({ ...data.aliases, sd: "dp", dy2st: "static", pir: "static" }));
// Words that the filter ignores, from ordinary sentences and from PaddleNLP's names.
const FILLER = /^(|with|and|under|in|amp|llm|auto|align|dygraph|bs\d+|[dtp]p1)$/;

const stemOf = (word) => (MEANINGS.has(word) ? word : word.replace(/\d+$/, ""));
const meaningOf = (word) => MEANINGS.get(stemOf(word));

function unalias(word) {
  const stem = word.replace(/\d+$/, "");
  return ALIASES.get(word) ?? (ALIASES.has(stem) ? ALIASES.get(stem) + word.slice(stem.length) : word);
}

function wordsOf(text) {
  const pieces = text.toLowerCase()
    .replace(/master[-_\s]?grad(ient)?s?/g, "mastergrad")
    .split(/[^\p{L}\p{N}]+/u).map(unalias);
  const words = [];
  for (const piece of pieces) {
    const last = words.at(-1) ?? "";
    if (/^\d+$/.test(piece) && /^\D+$/.test(last) && meaningOf(last + piece)) words.push(words.pop() + piece);
    else words.push(piece);
  }
  return distinct(words.filter((word) => !FILLER.test(word)));
}

// A known bug's id counts only as a whole: its pieces, such as "grad", would match by chance.
function parseQuery(text) {
  const tokens = text.toLowerCase().split(/[\s,]+/);
  const isBug = (token) => casesByBug.has(token) || bugsById.has(token);
  const words = wordsOf(tokens.filter((token) => !isBug(token)).join(" "));
  const isImplied = (word) => words.some((other) => other !== word && stemOf(other) === word);
  return { bugs: distinct(tokens.filter(isBug)), words: words.filter((word) => !isImplied(word)) };
}

const wordsByCase = new Map();

function wordsOfCase(item) {
  if (!wordsByCase.has(item)) {
    const names = [item.case, item.layout, item.precision, ...item.former_names];
    wordsByCase.set(item, distinct(names.flatMap(wordsOf)));
  }
  return wordsByCase.get(item);
}

// "zero" matches any stage. A partly typed word matches every word that begins with it.
function hasWord(item, wanted) {
  const isWhole = meaningOf(wanted) !== undefined;
  return wordsOfCase(item).some((word) =>
    isWhole ? word === wanted || stemOf(word) === wanted : word.startsWith(wanted));
}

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
