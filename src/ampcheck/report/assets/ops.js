// The view of ops: its filter, its grid, and what the panel says of an op.

const OP_RESULTS = {
  right: ["✓ right", "pass"],
  wrong: ["✕ wrong", "fail"],
  crashes: ["! crashes", "error"],
  unproven: ["? unproven", "inconclusive"],
  unsupported: ["○ unsupported", "skip"],
};
const CALLS_SHOWN = 4;

const opName = (item) => item.case.replace(/^op-/, "");
// Without its package, so that "paddle.nn.LayerNorm" finds F.layer_norm.
const bareName = (text) => squeezed(text.split(".").filter(Boolean).at(-1) ?? "");

// Commas separate ops. So do spaces, unless one op has all the words, as for "layer norm".
function parseOpQuery(text, items) {
  const query = { names: [], precision: [], bugs: [], ignored: [] };
  const isInAnOp = (name) => items.some((item) => squeezed(opName(item)).includes(name));
  for (const part of text.toLowerCase().replace(/\(.*?\)/g, " ").split(/[,;]/)) {
    const names = [];
    for (const token of part.split(/\s+/).filter(Boolean)) {
      const words = wordsOf(token);
      const precision = words.filter((word) => /^(fp32|fp16|bf16|o1|o2)$/.test(word));
      if (isBugId(token)) query.bugs.push(token);
      else if (precision.length && words.every(isSetupWord)) query.precision.push(...precision);
      else if (words.every(isSetupWord) && !isInAnOp(bareName(token))) query.ignored.push(...words);
      else if (words.length) names.push(bareName(token.replace(/^op-/, "")));
    }
    query.names.push(...(isInAnOp(names.join("")) ? [names.join("")] : names).filter(Boolean));
  }
  return { ...query, unknown: query.names.filter((name) => !isInAnOp(name)) };
}

// Dtypes are alternatives, and so are levels.
const hasPrecision = (precision, { precision: words }) => [/^o/, /^[fb]/].every((kind) => {
  const wanted = words.filter((word) => kind.test(word));
  return !wanted.length || wanted.some((word) => precision.toLowerCase().includes(word));
});

function filterOps(items) {
  const query = parseOpQuery(state.q, items);
  const isNamed = (item) => !query.names.length || query.names.some((name) => squeezed(opName(item)).includes(name));
  const shown = items.filter((item) => isNamed(item) && query.bugs.every((id) => casesByBug.get(id)?.includes(item)));
  const explanation = wordList([
    ...query.bugs.map((id) => [id, bugOf(id).title]),
    ...query.unknown.map((name) => [name, element("span", { class: "bad" }, "no op of this name was tested")]),
    ...query.ignored.map((word) => [word, "ignored: an op is tried with placements, not in a layout"]),
  ]);
  return { shown, explanation, query };
}

function opChipLook([result]) {
  const [label, look] = OP_RESULTS[result] ?? [severityLabel(result), `known-bug ${result}`];
  return [label, { class: `chip ${look}` }];
}

function opGrid(items, query) {
  const all = inPrecisionOrder(items.flatMap((item) => Object.keys(item.cells)));
  const asked = all.filter((precision) => hasPrecision(precision, query));
  const precisions = asked.length ? asked : all;
  const isExact = (item) => query.names.includes(bareName(opName(item)));
  const rows = [...items].sort((a, b) => isExact(b) - isExact(a) || naturally(a.case, b.case)).map((item) => [
    opName(item),
    precisions.map((precision) => item.cells[precision]).map((cell) => cell && [caseChip(item, cell[1], opChipLook(cell))]),
  ]);
  return groupCard("Ops on sharded inputs", items, grid("op", precisions, rows));
}

const opResults = (item) => Object.keys(item.cells).length > 0 && element("p", { class: "op-results" },
  Object.entries(item.cells).map(([precision, cell]) => {
    const [label, look] = opChipLook(cell);
    return element("span", look, `${precision} ${label}`);
  }));

function wrongCalls(calls = []) {
  const list = (some) => element("ul", { class: "calls mono" }, some.map((call) => element("li", {}, call)));
  const rest = calls.slice(CALLS_SHOWN);
  return calls.length > 0 && [
    element("p", {}, element("b", {}, "Placements that go wrong:")), list(calls.slice(0, CALLS_SHOWN)),
    rest.length > 0 && element("details", {}, element("summary", {}, `${rest.length} more`), list(rest)),
  ];
}
