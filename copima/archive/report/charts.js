
// The charts. A month is the integer 12 * year + month - 1, so that a bar and its label cannot drift apart.
const TIME_CHARTS = {
  issues: { title: "Issues opened", unit: "Issues / month", series: { issues: "blue" } },
  merge_requests: { title: "Merge requests opened", unit: "MRs / month", series: { merge_requests: "orange" } },
  commits: { title: "Commits", unit: "Commits / month", series: { commits: "grey" } },
  pipelines: { title: "Pipelines", unit: "Pipelines / month", series: { success: "green", failed: "red" } },
};
const HISTOGRAMS = {
  merge: { title: "Time to merge", unit: "Merged merge requests", resource: "merge_requests", color: "orange" },
  age: { title: "Age of open issues", unit: "Open issues", resource: "issues", color: "blue" },
};
const SERIES_NAMES = { issues: "Issues", merge_requests: "Merge requests", commits: "Commits", success: "Passed", failed: "Failed" };
const MONTH_NAMES = "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split(" ");
// A commit with an unset clock is dated 1970. Every later date up to the crawl is valid, however isolated.
const MIN_VALID_MONTH = 12 * 1971;
const TICK_LABEL_WIDTH = 68;
const parseMonth = (date) => 12 * Number(date.slice(0, 4)) + Number(date.slice(5, 7)) - 1;
const formatMonth = (month) => `${MONTH_NAMES[month % 12]} ${Math.floor(month / 12)}`;
const getColor = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const createRange = (first, last) => Array.from({ length: Math.max(last - first + 1, 0) }, (_, index) => first + index);
// The first and the last month that the user has dragged over, or null.
let zoomRange = null;

function getCountAxis(title, maxCount) {
  const magnitude = 10 ** Math.floor(Math.log10(Math.max(maxCount / 4, 1)));
  const dtick = [1, 2, 5, 10].map((factor) => factor * magnitude).find((step) => maxCount / step <= 4);
  const range = [0, 1.05 * Math.max(maxCount, 1)];
  return { title: { text: title, standoff: 6 }, dtick, range, tickformat: ",d", tickangle: 0, showgrid: true };
}

function getMonthAxis(id, [first, last]) {
  const maxTickCount = Math.max((getElement(id).clientWidth - 130) / TICK_LABEL_WIDTH, 1);
  const step = [1, 2, 3, 6, 12, 24, 60, 120, 240].find((size) => (last - first + 1) / size <= maxTickCount) ?? 600;
  const tickvals = createRange(first, last).filter((month) => month % step === 0);
  const ticktext = tickvals.map(formatMonth);
  return { range: [first - 0.5, last + 0.5], tickvals, ticktext, tickangle: 0, ticks: "outside", fixedrange: false };
}

// Show the caption with the limits of the data. Return false if there is nothing to draw.
function renderCaption(id, title, summary, coverage, hasData, sinceNote) {
  const warnings = [];
  if (coverage.isAbsent) warnings.push(`Unknown: ${coverage.description}.`);
  else if (coverage.statuses.length) warnings.push(`Incomplete: ${coverage.description}.`);
  if (coverage.since) warnings.push(sinceNote);
  const details = hasData ? summary : coverage.statuses.length ? "" : "no records";
  getElement(id).previousElementSibling.replaceChildren(
    createElement("span", {}, title, details && createElement("span", { className: "muted" }, ` · ${details}`)),
    warnings.length ? createElement("p", { className: "notice warning" }, warnings.join(" ")) : "",
  );
  getElement(id).hidden = !hasData;
  if (!hasData) Plotly.purge(id);
  return hasData;
}

function drawChart(id, traces, { xaxis, yaxis, yaxis2, ...layout }) {
  const [muted, border, surface] = ["muted", "border", "surface"].map(getColor);
  const axis = { automargin: true, fixedrange: true, zeroline: false, showgrid: false, gridcolor: border, tickcolor: border };
  const chart = getElement(id);
  const defaults = {
    width: chart.clientWidth,
    height: chart.clientHeight,
    margin: { l: 8, r: 8, t: 8, b: 24 },
    font: { family: "system-ui, sans-serif", size: 11, color: muted },
    paper_bgcolor: surface,
    plot_bgcolor: surface,
    hoverlabel: { bgcolor: surface, bordercolor: muted, font: { color: getColor("text") }, align: "left" },
    showlegend: traces.length > 1,
    dragmode: false,
    barmode: "stack",
  };
  const axes = { xaxis: { ...axis, ...xaxis }, yaxis: { ...axis, ...yaxis }, yaxis2: { ...axis, ...yaxis2 } };
  Plotly.react(chart, traces, { ...defaults, ...axes, ...layout }, { displayModeBar: false, showTips: false, showAxisDragHandles: false });
}

function getMonthCounts(node, name) {
  const entries = Object.entries(node.counts[name] ?? {}).filter(([date]) => date);
  return new Map(entries.map(([date, count]) => [parseMonth(date), count]));
}

// All time charts of a node share one range, from its first valid date to the crawl.
function getFullRange(node) {
  const months = Object.keys(SERIES_NAMES).flatMap((name) => [...getMonthCounts(node, name).keys()]);
  const validMonths = months.filter((month) => month >= MIN_VALID_MONTH);
  const last = data.crawledAt ? parseMonth(data.crawledAt) : Math.max(MIN_VALID_MONTH, ...validMonths);
  return [Math.min(last - 5, ...validMonths), last];
}

function renderTimeChart(id, node, fullRange, range) {
  const { title, unit, series } = TIME_CHARTS[id];
  const coverage = getCoverage(node, id);
  const counts = Object.keys(series).map((name) => getMonthCounts(node, name));
  const getTotal = (month) => sumValues(counts.map((each) => each.get(month) ?? 0));
  const drawableCount = sumValues(createRange(...fullRange).map(getTotal));
  const months = createRange(...range);
  const totals = months.map(getTotal);
  const [passed, shownCount] = [months.map((month) => counts[0].get(month) ?? 0), sumValues(totals)];
  // Months are incomplete before --since, and from the month in which a project was last fetched.
  const firstWholeMonth = coverage.since ? parseMonth(coverage.since) + (coverage.since.endsWith("-01") ? 0 : 1) : 0;
  const firstOpenMonth = coverage.firstFetchDate ? parseMonth(coverage.firstFetchDate) : fullRange[1];
  const isPartial = (month) => month < firstWholeMonth || month >= firstOpenMonth;
  const outlierCount = coverage.recordCount - drawableCount;
  const summary = [
    id === "pipelines" && shownCount
      ? `${((100 * sumValues(passed)) / shownCount).toFixed(1)}% of ${formatNumber(shownCount)} passed`
      : `${formatNumber(shownCount)} in this period`,
    coverage.lastFetchDate && `fetched ${[...new Set([coverage.firstFetchDate, coverage.lastFetchDate])].join(" to ")}`,
    id === "issues" && node.counts.moved && `${formatNumber(sumCounts(node.counts.moved))} moved, counted in the new project`,
    outlierCount && `${formatNumber(outlierCount)} not drawn: undated, dated 1970 or after the crawl`,
  ];
  const sinceNote = `Those last updated before ${coverage.since} were not fetched.`;
  if (!renderCaption(id, title, summary.filter(Boolean).join(" · "), coverage, coverage.recordCount > 0, sinceNote)) return;

  const describeMonth = (month) => {
    const lines = Object.keys(series).map((name, index) => `${SERIES_NAMES[name]}: ${formatNumber(counts[index].get(month) ?? 0)}`);
    if (id === "pipelines" && getTotal(month)) lines.push(`Success rate: ${Math.round((100 * (counts[0].get(month) ?? 0)) / getTotal(month))}%`);
    return [`<b>${formatMonth(month)}</b>${isPartial(month) ? " (incomplete)" : ""}`, ...lines].join("<br>");
  };
  const traces = Object.entries(series).map(([name, color], index) => ({
    type: "bar",
    name: SERIES_NAMES[name],
    x: months,
    y: months.map((month) => counts[index].get(month) ?? 0),
    marker: { color: getColor(`chart-${color}`), opacity: months.map((month) => (isPartial(month) ? 0.45 : 1)) },
    ...(index ? { hoverinfo: "skip" } : { hovertext: months.map(describeMonth), hoverinfo: "text" }),
  }));
  if (id === "pipelines") {
    const y = totals.map((total, index) => (total ? passed[index] / total : null));
    const style = { line: { color: getColor("text"), width: 1.5 }, marker: { size: 3 }, hoverinfo: "skip" };
    traces.push({ name: "Success rate", x: months, y, yaxis: "y2", mode: "lines+markers", showlegend: false, ...style });
  }
  const partialRanges = [
    [range[0], Math.min(firstWholeMonth - 1, range[1])],
    [Math.max(firstOpenMonth, firstWholeMonth, range[0]), range[1]],
  ].filter(([first, last]) => first <= last);
  const band = { type: "rect", yref: "paper", y0: 0, y1: 1, layer: "below", line: { width: 0 }, fillcolor: getColor("amber-back") };
  const label = { yref: "paper", y: 1, yanchor: "bottom", xanchor: "right", showarrow: false, font: { color: getColor("amber") } };
  const [, lastPartialMonth] = partialRanges.at(-1) ?? [];
  const labelText = firstOpenMonth === fullRange[1] && !coverage.since ? "unfinished month" : "shaded months are incomplete";
  drawChart(id, traces, {
    margin: { l: 64, r: 52, t: id === "pipelines" ? 44 : 18, b: 26 },
    legend: { orientation: "h", x: 0, y: 1.12, entrywidth: 45, yanchor: "bottom", traceorder: "normal", itemclick: false, itemdoubleclick: false },
    xaxis: getMonthAxis(id, range),
    yaxis: getCountAxis(unit, Math.max(...totals)),
    yaxis2: { title: { text: "Success rate", standoff: 4 }, overlaying: "y", side: "right", range: [0, 1.05], tickvals: [0, 0.5, 1], tickformat: ".0%" },
    shapes: partialRanges.map(([first, last]) => ({ ...band, x0: first - 0.5, x1: last + 0.5 })),
    annotations: lastPartialMonth ? [{ ...label, xref: "paper", x: 1, text: labelText }] : [],
    hovermode: "x",
    // On a touch screen, a swipe scrolls the page, and the period menu replaces zooming.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
  });
  getElement(id).removeAllListeners("plotly_relayout");
  getElement(id).on("plotly_relayout", (event) => {
    const [start, end] = [event["xaxis.range[0]"], event["xaxis.range[1]"]];
    zoomRange = start === undefined ? null : [Math.max(Math.round(start), range[0]), Math.min(Math.round(end), range[1])];
    setTimeout(renderCharts);
  });
}

function renderHistogram(id, node) {
  const { title, unit, resource, color } = HISTOGRAMS[id];
  const coverage = getCoverage(node, resource);
  const labels = data.binLabels[id];
  const counts = labels.map((_, index) => node.counts[id]?.[index] ?? 0);
  const undatedCount = node.counts[id]?.[""] ?? 0;
  const summary = `${formatNumber(sumValues(counts))} ${id === "age" ? `open on ${coverage.lastFetchDate}` : "merged"}`;
  const sinceNote = `${unit} last updated before ${coverage.since} are missing.`;
  const undatedNote = undatedCount ? ` · ${formatNumber(undatedCount)} not drawn: undated` : "";
  if (!renderCaption(id, title, summary + undatedNote, coverage, sumCounts(node.counts[id]) > 0, sinceNote)) return;
  const hovertext = labels.map((label, index) => `${label}: ${formatNumber(counts[index])}`);
  const marker = { color: getColor(`chart-${color}`) };
  drawChart(id, [{ type: "bar", orientation: "h", x: counts, y: labels, marker, hovertext, hoverinfo: "text" }], {
    margin: { l: 8, r: 20, t: 4, b: 24 },
    xaxis: getCountAxis(unit, Math.max(...counts)),
    yaxis: { type: "category", autorange: "reversed", dtick: 1, ticklabelstandoff: 4 },
    hovermode: "closest",
  });
}

function renderCharts() {
  const fullRange = getFullRange(selectedNode);
  const periodLength = Number(getElement("period").value);
  const range = zoomRange ?? (periodLength ? [fullRange[1] - periodLength + 1, fullRange[1]] : fullRange);
  getElement("reset-zoom").hidden = !zoomRange;
  for (const id in TIME_CHARTS) renderTimeChart(id, selectedNode, fullRange, range);
  for (const id in HISTOGRAMS) renderHistogram(id, selectedNode);
}

function resetZoom() {
  if (document.activeElement === getElement("reset-zoom")) getElement("period").focus();
  zoomRange = null;
  renderCharts();
}
