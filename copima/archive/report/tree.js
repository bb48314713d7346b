
// The tree of groups and projects, and the start of the report. The URL's fragment is the selected path.
const COLUMN_LABELS = { issues: "Issues", merge_requests: "MRs", commits: "Commits" };
const nodes = new Map();
const getSelfAndAncestors = (node) => (node ? [node, ...getSelfAndAncestors(node.parent)] : []);
const encodePath = (path) => path.split("/").map(encodeURIComponent).join("/");

// A personal namespace or a group outside the scope has no record, so its node is created from descendants' paths.
function getOrCreateNode(path) {
  if (!nodes.has(path)) {
    const separatorIndex = path.lastIndexOf("/");
    const name = path.slice(separatorIndex + 1);
    const node = { path, name, kind: "group", children: [], projects: 0, counts: {}, coverageCounts: {}, visibleCount: PAGE_SIZE };
    node.parent = path ? getOrCreateNode(path.slice(0, Math.max(separatorIndex, 0))) : null;
    node.parent?.children.push(node);
    nodes.set(path, node);
  }
  return nodes.get(path);
}

function addCount(table, name, key, count) {
  const counts = (table[name] ??= {});
  counts[key] = (counts[key] ?? 0) + count;
}

function buildTree() {
  for (const [path, name, kind, visibility, isArchived, series, coverageIndexes] of data.areas) {
    const area = Object.assign(getOrCreateNode(path), { kind, visibility, isArchived }, name && { name: String(name) });
    for (const node of series ? getSelfAndAncestors(area) : []) {
      node.projects++;
      for (const name in series) for (const key in series[name]) addCount(node.counts, name, key, series[name][key]);
      data.resources.forEach((resource, index) => addCount(node.coverageCounts, resource, coverageIndexes[index], 1));
    }
  }
  const { compare } = new Intl.Collator("en", { numeric: true });
  for (const node of nodes.values()) node.children.sort((a, b) => b.projects - a.projects || compare(a.path, b.path));
  Object.assign(root, { name: "Everything", isOpen: true });
  if (root.children.length <= 20 && root.children.length) root.children[0].isOpen = true;
}

function createCountCell(node, resource) {
  const { recordCount, statuses, isAbsent, description } = getCoverage(node, resource);
  const absentLabel = statuses.length > 1 ? "unknown" : formatStatus(statuses[0]);
  const text = isAbsent ? absentLabel : `${statuses.length ? "≥ " : ""}${formatNumber(recordCount)}`;
  const cell = createElement("td", { className: isAbsent ? "absent" : "" }, text);
  if (statuses.length) cell.title = description;
  cell.dataset.label = COLUMN_LABELS[resource];
  return cell;
}

// A search result has no `depth`, and shows its path under its name.
function createTreeRow(node, depth) {
  const isExpandable = depth !== undefined && node.children.length > 0;
  const toggle = createElement("button", { className: "toggle", disabled: !isExpandable }, node.isOpen ? "▾" : "▸");
  Object.assign(toggle, { ariaLabel: `Expand ${node.name}`, ariaExpanded: Boolean(node.isOpen) });
  toggle.onclick = () => {
    node.isOpen = !node.isOpen;
    renderTree();
  };
  const link = createElement("a", { className: `select ${node.kind}`, href: `#/${encodePath(node.path)}` }, node.name);
  if (node === selectedNode) link.ariaCurrent = "true";
  const flags = [node.visibility !== "public" && node.visibility, node.isArchived && "archived"].filter(Boolean);
  const label = createElement(
    "span",
    {},
    link,
    ...flags.map((flag) => createElement("span", { className: "badge" }, flag)),
    depth === undefined && createElement("small", { className: "muted" }, node.path),
  );
  const projectCell = createElement("td", {}, node.kind === "group" && formatNumber(node.projects));
  projectCell.dataset.label = "Projects";
  const row = createElement(
    "tr",
    { className: node === selectedNode ? "selected" : "" },
    createElement("td", {}, createElement("div", {}, toggle, label)),
    projectCell,
    ...Object.keys(COLUMN_LABELS).map((resource) => createCountCell(node, resource)),
  );
  row.style.setProperty("--depth", Math.min(depth ?? 0, 8));
  return row;
}

function createSubtreeRows(node, depth) {
  const createChildRows = (child) => createSubtreeRows(child, depth + 1);
  return [createTreeRow(node, depth), ...(node.isOpen ? paginateRows(node.children, createChildRows, node, renderTree) : [])];
}

const searchPageState = { visibleCount: PAGE_SIZE };
function renderTree() {
  const searchText = getElement("search").value.trim().toLowerCase();
  const isMatch = (node) => node.path && `${node.path}\n${node.name}`.toLowerCase().includes(searchText);
  const rows = searchText
    ? paginateRows([...nodes.values()].filter(isMatch), (node) => createTreeRow(node), searchPageState, renderTree)
    : createSubtreeRows(root, 0);
  if (!rows.length) rows.push(createElement("tr", {}, createElement("td", { colSpan: 5 }, "No group or project matches.")));
  replaceRows(getElement("tree"), rows);
  getElement("legend").hidden = !getElement("tree").querySelector("td[title]:not(.absent)");
}

function selectNodeFromUrl() {
  const hash = location.hash.toLowerCase();
  selectedNode = [...nodes.values()].find((node) => `#/${encodePath(node.path)}`.toLowerCase() === hash) ?? root;
  for (const { parent } of getSelfAndAncestors(selectedNode).slice(0, -1)) parent.isOpen = true;
  for (const node of getSelfAndAncestors(selectedNode).slice(0, -1))
    node.parent.visibleCount = Math.max(node.parent.visibleCount, node.parent.children.indexOf(node) + 1);
  getElement("selection").textContent = selectedNode.path || "Everything in the mirror";
  // On a site, `pagePaths` has the areas whose page is not at their own path.
  if (data.pagePaths) {
    const path = new Map(data.pagePaths).get(selectedNode.path) ?? (selectedNode.path || "explore");
    Object.assign(getElement("open-area"), { hidden: false, href: `./${encodePath(path)}/index.html` });
  }
  renderTree();
  resetZoom();
}

const root = getOrCreateNode("");
let selectedNode = root;
renderHeader();
renderCoverage();
buildTree();
selectNodeFromUrl();
const selectedRow = getElement("tree").querySelector(".selected");
selectedRow.closest(".scroll").scrollTop = selectedRow.offsetTop - 200;
onhashchange = selectNodeFromUrl;
getElement("search").oninput = renderTree;
getElement("period").onchange = getElement("reset-zoom").onclick = resetZoom;
matchMedia("(prefers-color-scheme: dark)").onchange = renderCharts;
let chartWidth = getElement("charts").clientWidth;
new ResizeObserver(() => {
  if (chartWidth !== (chartWidth = getElement("charts").clientWidth)) setTimeout(renderCharts);
}).observe(getElement("charts"));
