// Fills the page, and follows the address: #case=NAME and #view=NAME can be shared as links.

const undrawnViews = new Map([
  ["trends", showTrends], ["paddle", showPaddleCoverage], ["faults", showFaults],
]);
const VIEWS = ["cases", ...undrawnViews.keys()];

function showHeader() {
  const mark = { passed: "✓", failed: "✕", incomplete: "!" }[data.status];
  document.title = `ampcheck: ${data.counts}`;
  byId("status").append(`${mark} ${data.status}`);
  byId("status").className = data.status;
  byId("counts").append(`${data.counts} in ${Math.round(data.seconds)} s`);
  const commit = data.commit && `commit ${data.commit.slice(0, 10)}`;
  byId("setting").append([data.setting, commit, data.started].filter(Boolean).join(" · "));
  byId("warnings").append(...data.warnings.map((text) => element("p", { class: "warning" }, text)));
}

function followAddress() {
  const address = new URLSearchParams(location.hash.slice(1));
  const view = VIEWS.includes(address.get("view")) ? address.get("view") : "cases";
  for (const link of document.querySelectorAll("nav a")) {
    link.setAttribute("aria-current", link.dataset.view === view);
    byId(link.dataset.view).hidden = link.dataset.view !== view;
  }
  undrawnViews.get(view)?.(byId(view));
  undrawnViews.delete(view);
  if (view !== "cases") return;
  const name = address.get("case");
  if (name !== null) {
    showCase(casesByName.get(name) ?? data.cases.find((item) => item.former_names.includes(name)));
  } else if (!location.hash) {
    // On a narrow screen the panel would cover the grid.
    showCase(matchMedia("(max-width: 1250px)").matches ? undefined : mostInterestingCase());
  }
}

showHeader();
showScores();
showAttention();
showLegend();
showGrids();
byId("search").addEventListener("input", applyFilters);
byId("outcome").addEventListener("change", applyFilters);
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !byId("detail").hidden) location.hash = caseLink("");
});
addEventListener("DOMContentLoaded", () => {
  addEventListener("hashchange", followAddress);
  followAddress();
});
