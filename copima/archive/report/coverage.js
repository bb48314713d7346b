// The first of the report's three scripts, which are concatenated: the shared functions and the coverage section.
// Text from GitLab is inserted only as text nodes. It is never passed to Plotly, which parses HTML in labels.
"use strict";

const PAGE_SIZE = 100;
const STATUS_LABELS = { never_fetched: "not fetched", filtered: "filtered", omitted: "omitted" };
const getElement = (id) => document.getElementById(id);
const data = JSON.parse(getElement("data").textContent);
const formatNumber = (value) => value.toLocaleString("en");
const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
const formatStatus = (status) => STATUS_LABELS[status] ?? status;
const formatResourceName = (name) => name.replaceAll("_", " ");
const sumValues = (values) => values.reduce((a, b) => a + b, 0);
const sumCounts = (counts = {}) => sumValues(Object.values(counts));

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

// Render only the first pageState.visibleCount items, so that the load time does not depend on the list length.
function paginateRows(items, createRows, pageState, rerender) {
  const rows = items.slice(0, pageState.visibleCount).flatMap(createRows);
  if (items.length <= pageState.visibleCount) return rows;
  const onclick = () => {
    pageState.visibleCount *= 3;
    rerender();
  };
  const label = `Show more (${formatNumber(items.length - pageState.visibleCount)} left)`;
  const button = createElement("button", { className: "more", onclick }, label);
  return [...rows, createElement("tr", {}, createElement("td", { colSpan: 5 }, button))];
}

// Rows are added or removed only after the focused one, so the focus returns to the control at the same position.
function replaceRows(tableBody, rows) {
  const getControls = (row) => [...row.querySelectorAll("a, button")];
  const focusedRow = tableBody.contains(document.activeElement) && document.activeElement.closest("tr");
  const rowIndex = focusedRow ? focusedRow.sectionRowIndex : -1;
  const controlIndex = focusedRow && getControls(focusedRow).indexOf(document.activeElement);
  tableBody.replaceChildren(...rows);
  const controls = rows[rowIndex] ? getControls(rows[rowIndex]) : [];
  const control = controls.slice(controlIndex).find((each) => !each.disabled);
  control?.focus({ preventScroll: true });
}

function renderHeader() {
  document.title = getElement("host").textContent = `Mirror of ${data.host}`;
  const parts = [
    data.asOf && `as of ${data.asOf.slice(0, 16).replace("T", " ")} UTC`,
    data.gitlabVersion && `GitLab ${data.gitlabVersion}`,
    data.account && `as seen by ${data.account}`,
    data.crawledAt ? `last crawled ${data.crawledAt.slice(0, 16).replace("T", " ")} UTC` : "crawl date unknown",
    data.scope && `limited to ${data.scope}`,
    data.hasRecordHooks && "hooks may have dropped or changed records",
  ];
  getElement("subtitle").textContent = parts.filter(Boolean).join(" · ");
}

// On a phone, a long list starts collapsed, so that the tree and the charts are not many screens down.
const hasRoom = (itemCount) => itemCount <= 6 || matchMedia("(min-width: 641px)").matches;

function createFinding({ heading, items, remedy, commands, is_gap }) {
  return createElement(
    "details",
    { className: is_gap ? "notice" : "notice harmless", open: hasRoom(sumValues(data.findings.map((each) => each.items.length))) },
    createElement("summary", {}, heading),
    createElement("ul", {}, ...items.map((item) => createElement("li", {}, item))),
    remedy + (commands.length ? ":" : ""),
    ...commands.map((command) => createElement("code", {}, command)),
  );
}

function createTile([resource, count, absentStatus, shortfall]) {
  const name = formatResourceName(resource);
  const className = shortfall && absentStatus !== "unsupported" ? "notice warning" : "notice";
  const details = absentStatus ? formatStatus(absentStatus) : shortfall;
  const number = !absentStatus && createElement("b", {}, `${shortfall ? "≥ " : ""}${formatNumber(count)} `);
  return createElement("li", { className }, number, name, createElement("small", {}, details || "complete"));
}

function renderCoverage() {
  const banner = getElement("banner");
  if (!data.tiles) return banner.append(data.findings[0].heading);
  const gaps = data.findings.filter((finding) => finding.is_gap);
  const extent = `every record of these resources that the account could read${data.scope ? " in its scope" : ""}`;
  if (!gaps.length) Object.assign(banner, { className: "notice success", textContent: `The mirror is complete: it has ${extent}.` });
  else if (gaps.every(({ status }) => status === "disabled"))
    banner.textContent = `The mirror has ${extent}, but some features are disabled or closed to that account.`;
  else {
    banner.classList.add("warning");
    banner.textContent = "The mirror may lack records, for the reasons below. The counts and charts mark each part that is affected.";
  }
  getElement("tile-list").open = hasRoom(data.tiles.length);
  getElement("tile-list").hidden = false;
  getElement("findings").append(...data.findings.map(createFinding));
  getElement("tiles").append(...data.tiles.map(createTile));
  getElement("unrequested").hidden = !data.unrequested.length;
  getElement("unrequested").append(
    createElement("summary", {}, `${formatCount(data.unrequested.length, "optional resource")} not requested`),
    `Add them to a crawl with --with: ${data.unrequested.join(", ")}`,
  );
  const truncationNote = data.gapCount > data.gaps.length ? ` (the first ${formatNumber(data.gaps.length)})` : "";
  getElement("gap-list").hidden = !data.gapCount;
  getElement("gap-list").firstElementChild.textContent = `${formatCount(data.gapCount, "gap")} from gaps.jsonl${truncationNote}`;
  getElement("gap-search").oninput = renderGaps;
  renderGaps();
}

const gapPageState = { visibleCount: PAGE_SIZE };
function renderGaps() {
  const searchText = getElement("gap-search").value.trim().toLowerCase();
  const matchingGaps = data.gaps.filter((gap) => gap.join(" ").toLowerCase().includes(searchText));
  const createRow = ([reason, resource, path, key, detail]) => {
    const texts = [reason, resource, path ?? "(the instance)", key ?? "the entire list", detail];
    return createElement("tr", {}, ...texts.map((text) => createElement("td", {}, text)));
  };
  replaceRows(getElement("gaps"), paginateRows(matchingGaps, createRow, gapPageState, renderGaps));
}

// Summarize the coverage of a resource over the projects of a tree node.
function getCoverage(node, resource) {
  const entries = Object.entries(node.coverageCounts[resource] ?? {}).map(([index, projectCount]) => {
    const [status, fetchedAt, since] = data.coverages[index];
    return { status, fetchedAt, since, projectCount };
  });
  const shortfalls = entries.filter(({ status }) => status !== "complete" && status !== "unverified");
  const projectCounts = {};
  for (const { status, projectCount } of shortfalls) projectCounts[status] = (projectCounts[status] ?? 0) + projectCount;
  const statuses = Object.keys(projectCounts);
  const series = resource === "pipelines" ? ["success", "failed"] : [resource];
  const recordCount = sumValues(series.map((name) => sumCounts(node.counts[name])));
  const listed = entries.filter((entry) => !shortfalls.includes(entry) || entry.status === "filtered");
  const fetchDates = (listed.length ? listed : entries).map(({ fetchedAt }) => fetchedAt.slice(0, 10)).sort();
  const describeStatus = (status) =>
    formatStatus(status) + (node.projects > 1 ? ` in ${formatNumber(projectCounts[status])}` : "");
  return {
    recordCount,
    statuses,
    // Nothing is known, so neither a number nor a chart may be shown.
    isAbsent: entries.length > 0 && !listed.length && !recordCount,
    description:
      statuses.map(describeStatus).join(", ") + (node.projects > 1 ? ` of ${formatCount(node.projects, "project")}` : ""),
    since: shortfalls.reduce((latest, { since }) => (since > latest ? since : latest), ""),
    firstFetchDate: fetchDates[0] ?? "",
    lastFetchDate: fetchDates.at(-1) ?? "",
  };
}
