// The panel that shows one case.

function boundsTable(item) {
  const names = distinct([...Object.keys(item.usage), ...Object.keys(item.errors)]);
  return listTable(["Bound", "Largest error", "Share used"], names.map((name) => {
    const share = item.usage[name];
    const within = Number.isFinite(share) && share <= 1;
    return [name, formatNumber(item.errors[name]), share !== undefined && [
      bar(share, within ? usageColour(Math.max(share, 0.33)) : RED),
      element("span", { class: within ? "" : "bad" }, formatShare(share)),
    ]];
  }));
}

function copyable(text) {
  const block = element("pre", { class: "command" }, text);
  const button = element("button", { type: "button" }, "Copy");
  button.addEventListener("click", async () => {
    getSelection().selectAllChildren(block);
    try {
      await navigator.clipboard.writeText(text);
      button.textContent = "Copied";
    } catch {
      button.textContent = "Selected"; // browsers refuse the clipboard to pages served over http
    }
  });
  return element("div", { class: "spread" }, block, button);
}

function showCase(item) {
  const panel = byId("detail");
  for (const chart of panel.querySelectorAll(".chart")) Plotly.purge(chart);
  document.querySelector('.chip[aria-current="true"]')?.removeAttribute("aria-current");
  panel.hidden = !item;
  if (!item) return;
  chipsByName.get(item.case).setAttribute("aria-current", "true");

  const badge = element("span", { class: `chip ${item.verdict}` }, outcomeLabel(item.verdict));
  if (item.verdict === "pass") badge.style.background = usageColour(item.worst);
  panel.replaceChildren(element("div", {},
    element("div", { class: "spread" },
      element("h2", {}, item.case),
      item.verdict !== "skip" && element("span", { class: "muted" }, `${formatNumber(item.seconds)} s`),
      badge,
      element("a", { href: "#view=cases&case=", class: "muted" }, "Close")),
    item.former_names.length > 0 && element("p", { class: "muted" }, `Formerly ${item.former_names.join(", ")}`),
    item.command && copyable(item.command),
    (jumpsByCase.get(item.case) ?? []).map((jump) => element("p", { class: "warning" }, `▲ ${describeJump(jump)}`)),
    item.findings.map((finding) =>
      element("pre", { class: finding.known_bug ? "finding explained" : "finding" }, describeFinding(finding))),
    item.notes.map((note) => element("pre", {}, note)),
    Object.keys(item.usage).length > 0 && boundsTable(item)));
  panel.scrollTop = 0;

  if (item.losses.length) drawLoss(panel, item);
  if (item.layer_errors.length) drawLayerErrors(panel, item);
  if (item.loss_scales.length) drawLossScale(panel, item);
  if (item.history) drawCaseHistory(panel, item.history);
  if (item.log_dir) panel.append(element("h3", {}, "Logs of the ranks"), element("pre", {}, item.log_dir));
}

function mostInterestingCase() {
  const passed = data.cases.filter((item) => item.verdict === "pass");
  return data.cases.find(isFailure) ?? casesByName.get(data.jumps[0]?.case) ??
    passed.sort((a, b) => finite(b.worst) - finite(a.worst))[0];
}
