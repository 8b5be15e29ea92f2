// The URL's fragment holds all of the page's state. Controls change it, and main.js redraws.

// view; q and outcome filter the cases, and case opens one; bug opens a known bug;
// find, sort and file filter, order and open the files of a coverage list.
const ADDRESS_KEYS = ["view", "q", "outcome", "case", "bug", "find", "sort", "file"];
let state = {};

function readAddress() {
  const address = new URLSearchParams(location.hash.slice(1));
  return Object.fromEntries(ADDRESS_KEYS.map((key) => [key, address.get(key) ?? ""]));
}

function addressWith(changes) {
  // Ops are filtered by their names, and the other views by the words of a setup.
  const changesFilter = changes.view && (changes.view === "ops") !== (state.view === "ops");
  const pairs = Object.entries({ ...state, ...(changesFilter && { q: "", outcome: "" }), ...changes }).filter(([, value]) => value);
  return `#${new URLSearchParams(pairs)}`;
}

// Switching views resets everything except the filter.
const toView = (view, more) => ({ view, case: "", bug: "", find: "", sort: "", file: "", ...more });
const viewOf = (item) => (item.kind === "op" ? "ops" : "cases");
const toCase = (item) => toView(viewOf(item), { case: item.case });

const linkChanges = new WeakMap();

function link(changes, attributes, ...children) {
  const node = element("a", { href: addressWith(changes), ...attributes }, children);
  linkChanges.set(node, changes);
  return node;
}

// Of thousands of links, only the one that is about to be followed or copied needs to be current.
for (const type of ["pointerover", "focusin", "click"]) {
  addEventListener(type, ({ target }) => {
    const node = target.closest?.("a");
    if (linkChanges.has(node)) node.href = addressWith(linkChanges.get(node));
  }, true);
}

function go(changes, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", addressWith(changes));
  followAddress();
}

// Continuous typing makes one entry in the browser's history.
function bindInput(input, key) {
  let typedAt = null;
  input.addEventListener("input", () => {
    go({ [key]: input.value }, { replace: typedAt === location.hash });
    typedAt = location.hash;
  });
  input.addEventListener("blur", () => { typedAt = null; });
}
