// Fills the page, and draws the view that the URL names.

const STATUS_MARKS = { passed: "✓", failed: "✕", incomplete: "!" };
// Each view's name, its section and what draws it.
const VIEWS = new Map([
  ["cases", ["Cases", "cases", showCases]],
  ["ops", ["Ops", "cases", showCases]],
  ["bugs", ["Known bugs", "bugs", showBugs]],
  ["trends", ["Trends", "trends", showTrends]],
  ["project", ["Project coverage", "project", showProjectCoverage]],
  ["paddle", ["Paddle coverage", "paddle", showPaddleCoverage]],
  ["faults", ["Faults", "faults", showFaults]],
]);
const panelCoversGrid = matchMedia("(max-width: 999px)");
// The state that is on the screen, and where the focus was when the panel opened.
let drawn = {};
let opener = null;

const findCase = (name) => casesByName.get(name) ?? data.cases.find((item) => item.former_names.includes(name));
const chipsOf = (name) => [...byId("grids").querySelectorAll(`[data-case="${CSS.escape(name)}"]`)];

function showHeader() {
  document.title = `ampcheck ${data.status}: ${data.counts}`;
  byId("status").append(`${STATUS_MARKS[data.status]} ${data.status}${data.is_patched ? ", with Paddle patched" : ""}`);
  byId("status").className = data.status;
  byId("counts").append(`${data.counts} in ${Math.round(data.seconds)} s`);
  byId("setting").append([data.setting, data.commits, data.started].filter(Boolean).join(" · "));
  byId("warnings").append(...data.warnings.map((text) => element("p", { class: "warning" }, text)));
  const hasOps = data.cases.some((item) => item.kind === "op");
  document.querySelector("nav").append(...[...VIEWS].filter(([view]) => view !== "ops" || hasOps)
    .map(([view, [name]]) => link(toView(view), { "data-view": view }, name)));
}

function focusPanel() {
  opener = byId("overview").contains(document.activeElement) ? document.activeElement : null;
  byId("detail").focus({ preventScroll: true });
}

function showCases() {
  const changed = (...keys) => keys.some((key) => state[key] !== drawn[key]);
  const item = findCase(state.case);
  const wasInPanel = byId("detail").contains(document.activeElement);
  if (changed("view", "q", "outcome")) showOverview();
  for (const chip of byId("grids").querySelectorAll("[aria-current]")) chip.removeAttribute("aria-current");
  for (const chip of item ? chipsOf(item.case) : []) chip.setAttribute("aria-current", "true");
  byId("unknown").hidden = Boolean(item || !state.case);
  byId("unknown").textContent = `This run has no case named ${state.case}.`;
  if (!changed("view", "case")) return;

  showCase(item);
  if (item && location.hash) {
    focusPanel();
  } else if (state.case && !item) {
    byId("unknown").scrollIntoView({ block: "center" });
  } else if (!item && wasInPanel) {
    (opener?.isConnected ? opener : chipsOf(drawn.case)[0] ?? byId("search")).focus();
  }
}

function followAddress() {
  state = readAddress();
  if (!location.hash && !panelCoversGrid.matches) state.case = mostInterestingCase()?.case ?? "";
  if (!VIEWS.has(state.view)) {
    const item = findCase(state.case) ?? data.cases.find((other) => other.kind !== "op") ?? data.cases[0];
    state.view = state.bug ? "bugs" : viewOf(item ?? {});
  }
  const [, id, show] = VIEWS.get(state.view);
  for (const tab of document.querySelectorAll("nav a")) tab.setAttribute("aria-current", tab.dataset.view === state.view);
  for (const section of document.querySelectorAll("main > section")) section.hidden = section.id !== id;

  // Lists are redrawn, so the keyboard focus must be restored.
  const place = document.activeElement.dataset?.focus;
  show(byId(id));
  if (place && document.activeElement === document.body) {
    byId(id).querySelector(`[data-focus="${CSS.escape(place)}"]`)?.focus({ preventScroll: true });
  }
  drawn = state;
}

showHeader();
showScores();
showAttention();
byId("outcome").append(...[...OUTCOME_FILTERS].map(([value, [name]]) => element("option", { value }, name)));
// Charts must wait for Plotly, but the grid need not.
state = { ...readAddress(), view: "cases" };
showOverview();
byId("cases").hidden = false;

addEventListener("DOMContentLoaded", () => {
  bindInput(byId("search"), "q");
  bindInput(byId("bug-search"), "q");
  // A link to the case that is open changes no state, and still leads into the panel.
  byId("overview").addEventListener("click", ({ target }) => {
    const wanted = linkChanges.get(target.closest("a"))?.case;
    if (wanted && wanted === state.case) focusPanel();
  });
  byId("outcome").addEventListener("change", ({ target }) => go({ outcome: target.value }));
  addEventListener("keydown", ({ key, target }) => {
    const isOpen = !byId("cases").hidden && !byId("detail").hidden;
    if (key === "Escape" && isOpen && !target.matches("input, select")) go({ case: "" });
  });
  addEventListener("hashchange", followAddress);
  followAddress();
});
