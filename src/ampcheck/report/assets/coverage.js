// The two lists of files, this project's and Paddle's, each leading to its unreached lines.

const unreachedCount = (file) => file.statements - file.covered;
// Each column's heading, and the order that puts the files that need tests first.
const COVERAGE_COLUMNS = new Map([
  ["path", ["File", (a, b) => naturally(a.path, b.path)]],
  ["percent", ["Coverage", (a, b) => a.percent - b.percent]],
  ["unreached", ["Statements not run", (a, b) => unreachedCount(b) - unreachedCount(a)]],
]);

function lineRanges(numbers) {
  const ranges = [];
  for (const number of numbers) {
    if (ranges.at(-1)?.[1] === number - 1) ranges.at(-1)[1] = number;
    else ranges.push([number, number]);
  }
  return ranges;
}

function unreachedParts(file, sourceOf) {
  const address = sourceOf(file);
  const lines = (numbers) => lineRanges(numbers).map(([first, last], index) => {
    const text = first === last ? `${first}` : `${first}–${last}`;
    return [index > 0 && ", ", address ? element("a", { href: `${address}#L${first}-L${last}` }, text) : text];
  });
  const source = Object.entries(file.source).map(([number, text]) => `${number.padStart(4)}  ${text}`);
  const parts = [
    file.unreached_functions.length > 0 &&
      element("p", {}, "Functions not run: ", element("span", { class: "mono" }, file.unreached_functions.join(", "))),
    file.unreached_lines.length > 0 && element("p", {}, "Lines not run: ", lines(file.unreached_lines)),
    file.partial_lines.length > 0 && element("p", {}, "Lines with a branch not taken: ", lines(file.partial_lines)),
    source.length > 0 && element("pre", {}, source.join("\n")),
  ].filter(Boolean);
  const nothing = unreachedCount(file) ? "The coverage file does not name the lines." : "Every line ran.";
  return element("tr", { class: "unreached" }, element("td", { colspan: 3 }, parts.length ? parts : nothing));
}

function showFiles(section, title, files, sourceOf = () => "") {
  if (!section.childElementCount) {
    const input = element("input", { type: "search", placeholder: "Filter by path or function", "aria-label": "Filter the files" });
    bindInput(input, "find");
    section.append(element("div", { class: "card" }, element("h2", {}, title),
      element("p", { class: "lead" }, input, " ", element("span", { class: "muted", role: "status" })), element("table")));
  }
  const asked = state.sort.replace(/^-/, "");
  const key = COVERAGE_COLUMNS.has(asked) ? asked : "unreached";
  const sign = state.sort.startsWith("-") ? -1 : 1;
  const wanted = state.find.toLowerCase().split(/\s+/);
  const shown = files
    .filter((file) => wanted.every((word) => `${file.path} ${file.unreached_functions}`.toLowerCase().includes(word)))
    .sort((a, b) => sign * COVERAGE_COLUMNS.get(key)[1](a, b));
  const headings = [...COVERAGE_COLUMNS].map(([name, [text]]) => {
    const isRising = (name === "unreached") === (sign < 0);
    return link({ sort: name === key && sign > 0 ? `-${name}` : name }, { "data-focus": name },
      text, name === key && (isRising ? " ↑" : " ↓"));
  });
  const table = listTable(headings, shown.map((file) => [
    link({ file: file.path === state.file ? "" : file.path },
      { class: "mono path", "aria-expanded": file.path === state.file, "data-focus": file.path }, file.path),
    [bar(file.percent / 100, PALETTE[0]), formatPercent(file.percent)],
    `${unreachedCount(file)} of ${file.statements}`,
  ]), "files");
  const opened = shown.findIndex((file) => file.path === state.file);
  table.tBodies[0].rows[opened]?.after(unreachedParts(shown[opened], sourceOf));
  section.querySelector("input").value = state.find;
  section.querySelector("[role=status]").textContent = `${shown.length} of ${files.length} files`;
  section.querySelector("table").replaceWith(table);
  if (drawn.file !== state.file) table.querySelector('[aria-expanded="true"]')?.focus();
}

function showProjectCoverage(section) {
  const { coverage, coverage_files: files } = data.scores;
  if (coverage === null) section.replaceChildren(hint("This project's coverage was not measured.", "--coverage coverage.xml"));
  else showFiles(section, `The tests run ${formatPercent(coverage)} of this project's lines and branches`, files);
}

function showPaddleCoverage(section) {
  const coverage = data.scores.paddle_coverage;
  const sourceOf = (file) => /^[0-9a-f]{40}$/.test(data.paddle_commit) &&
    `https://github.com/PaddlePaddle/Paddle/blob/${data.paddle_commit}/python/${encodeURI(file.path)}`;
  if (!coverage) section.replaceChildren(hint("Paddle's coverage was not measured.", "--paddle-coverage FILE"));
  else showFiles(section, `The suite runs ${formatPercent(coverage.percent)} of Paddle's AMP and auto-parallel source`, coverage.files, sourceOf);
}
