// The parts that no choice changes: sentences, findings, the verdict, memory over time and processes.
const CALLER_COLOURS = ["#ec7b60", "#6196ec", "#f0b648", "#4db790", "#a482dc", "#4fbfd6"];
const KIND_COLOURS = {
  in_use: "#ec7b60", held_free: "#f0b648", runtime_heap: "#4db790", mapped: "#6196ec", shared: "#a482dc",
  copy_on_write: "#e083b6", reclaimable: "#b5c95a", files: "#9aa5b5", stacks: "#4fbfd6",
};

const listItems = (lines) => lines.map((line) => el("li", {}, line));

function drawText() {
  document.title = `${data.subject} · heaptrace`;
  const started = new Date(data.started_ms);
  const when = data.started_ms && !isNaN(started) && `${started.toISOString().slice(0, 19).replace("T", " ")} UTC`;
  const command = data.process_count === 1 && data.processes[0].command;
  byId("origin").textContent = ["heaptrace", when, command].filter((part) => part).join("  ·  ");
  byId("headline").textContent = data.headline;
  byId("answer").textContent = data.answer;
  replace(byId("warnings"), listItems(data.warnings));
  replace(byId("omissions"), listItems(data.omissions));
  replace(byId("remarks"), listItems([...data.remarks, ...data.internal]));
}

function drawFindings() {
  const listed = new Set(stacks.map((row) => row.entry));
  const leads = (finding) => finding.metric === AT_PEAK && data.metric === AT_PEAK;
  byId("findings").hidden = data.findings.length === 0;
  for (const { title, metric, rows } of data.findings.toSorted((a, b) => leads(b) - leads(a))) {
    const item = ([value, caller, entry]) => el("li", {}, el("b", {}, value), " ", entry !== null && listed.has(entry)
      ? el("button", { class: "link name", title: caller, click: () => showCaller(entry, metric) }, el("span", {}, caller))
      : el("span", { class: "name", title: caller }, el("span", {}, caller)));
    const graph = metric === AT_PEAK && metrics.has(AT_PEAK) &&
      el("button", { id: "peak-graph", click: () => showGraph(AT_PEAK) }, "Show as a flame graph");
    byId("findings").append(el("div", { class: "bar" }, el("h2", {}, title), graph), el("ul", {}, rows.map(item)));
  }
}

function drawVerdict() {
  const { verdict } = data.memory;
  byId("verdict").hidden = !verdict;
  if (!verdict) return;
  const cause = ([size, what, under]) => el("li", {}, el("b", {}, size), " ", el("span", {}, what, under && el("div", { class: "faint" }, under)));
  const part = (title, items) => items.length > 0 && [el("h3", {}, title), el("ul", { class: title.toLowerCase() }, items)];
  replace(byId("verdict"),
    el("h2", {}, "Verdict", el("span", { class: `badge ${verdict.kind === "steady" ? "levelled" : "growing"}` }, verdict.label)),
    part("Code", verdict.causes.map(cause)),
    part("Next", listItems(verdict.next_steps)));
}

/** Those that made the peak, however short it was, and then those that held most over the whole trace. */
function callersToDraw(ceiling) {
  const area = (row) => (row.history ?? []).reduce((sum, value) => sum + value, 0);
  const height = (row) => Math.max(row.figures[AT_PEAK], highest(row.history ?? []));
  const visible = data.callers.filter((row) => height(row) >= ceiling / 200);
  const byArea = visible.toSorted((a, b) => area(b) - area(a));
  const tall = visible.filter((row) => height(row) >= ceiling / 10).sort((a, b) => height(b) - height(a));
  const ofPeak = tall.filter((row) => row.figures[AT_PEAK] > 0).sort((a, b) => b.figures[AT_PEAK] - a.figures[AT_PEAK]);
  const chosen = [...new Set([...ofPeak.slice(0, 3), ...tall.slice(0, 2), ...byArea])].slice(0, CALLER_COLOURS.length);
  return byArea.filter((row) => chosen.includes(row));
}

function drawTimeline() {
  const history = data.history?.bytes ?? [];
  const ceiling = Math.max(highest(history), data.peak?.bytes ?? 0);
  byId("timeline").hidden = history.length < 2 || ceiling === 0;
  if (byId("timeline").hidden) return;
  const end = data.duration_ms;
  const regular = history.map((_, at) => (at === history.length - 1 ? end : Math.min(at * data.history.step_ms, end)));
  // The peak is one more point, since it may fall between two.
  const peak = data.peak ? regular.findIndex((ms, at) => ms > data.peak.at_ms || at === regular.length - 1) : -1;
  const withPeak = (points, atPeak) => (peak < 0 ? points : points.toSpliced(peak, 0, atPeak));

  const bands = callersToDraw(ceiling).map((row, at) => {
    const { name, place } = callerOf(row);
    const pids = new Set(stacks.filter((stack) => stack.entry === row.entry).map((stack) => stack.pid));
    return {
      label: `${name}${place}${data.process_count > 1 && pids.size === 1 ? ` [${row.pid}]` : ""}`,
      colour: CALLER_COLOURS[at],
      values: withPeak(row.history ?? history.map(() => 0), row.figures[AT_PEAK]),
      click: () => showCaller(row.entry, [state.metric, AT_PEAK, ALLOCATED_BYTES].find((metric) => row.figures[metric] > 0)),
    };
  });
  const rest = withPeak(history, data.peak?.bytes).map((total, at) => Math.max(0, bands.reduce((left, band) => left - band.values[at], total)));
  if (highest(rest) > 0) bands.push({ label: "the rest", colour: "var(--rest)", values: rest });
  const title = data.tracked ? `${labelOf(LIVE_BYTES)} by caller` : `${labelOf(ALLOCATED_BYTES)} so far, by caller`;
  const times = withPeak(regular, Math.min(data.peak?.at_ms, end));
  drawBands(byId("timeline"), { title, trend: data.trend, times, bands, peak, mark: about });
}

function drawResidentChart() {
  const { chart } = data.memory;
  byId("resident-chart").hidden = !chart;
  if (!chart) return;
  const bands = chart.bands.map(([kind, label, values]) => ({ label, values, colour: KIND_COLOURS[kind] ?? "var(--rest)" }));
  // What changes least lies at the bottom, where it does not bend the others.
  const change = ({ values }) => highest(values) - Math.min(...values);
  bands.sort((a, b) => change(a) - change(b));
  drawBands(byId("resident-chart"), { title: "Resident memory by kind", times: chart.times_ms, bands, caption: chart.caption });
}

function drawResidentTables() {
  const line = ({ nested, label, cells }) =>
    el("tr", {}, el("td", { class: nested ? "left nested" : "left" }, label), cells.map((cell) => el("td", {}, cell)));
  byId("resident-tables").hidden = data.memory.tables.length === 0;
  replace(byId("resident-tables"), data.memory.tables.map(({ title, columns, rows, remarks }) => [
    el("table", {},
      el("tr", {}, el("th", { class: "left" }, el("h2", {}, title)), columns.map((word) => el("th", {}, word))),
      rows.map(line)),
    el("ul", {}, listItems(remarks)),
  ]));
}

function drawProcesses() {
  byId("processes-card").hidden = data.process_count < 2 || data.difference;
  const columns = shownMetrics.filter((metric) => metric < AT_PEAK);
  const spare = (metric) => (metric === columns[0] ? {} : { class: "spare" });
  const cells = (figures) => columns.map((metric) => el("td", spare(metric), figure(figures[metric], metric)));
  const withStacks = new Set(stacks.map((row) => row.pid));
  const line = ({ pid, name, command, exited, figures }) => el("tr", {},
    el("td", {}, pid && withStacks.has(pid)
      ? el("button", { class: "link", title: "Show its stacks", click: () => showProcess(pid) }, `${pid}`)
      : `${pid || "-"}`),
    el("td", { class: "grow name", title: command }, name, exited && faint(", exited"), command !== name && faint(`  ${command}`)),
    cells(figures));
  const unlisted = data.process_count - data.processes.length;
  replace(byId("processes"),
    el("tr", {}, el("th", {}, "Pid"), el("th", { class: "left" }, "Process"), columns.map((metric) => el("th", spare(metric), labelOf(metric)))),
    data.processes.map(line),
    unlisted > 0 && el("tr", {}, el("td"), el("td", { class: "left faint" }, `${count(unlisted)} more`), cells(data.other_processes)));
}

function drawCharts() {
  drawTimeline();
  drawResidentChart();
}

function drawOverview() {
  drawText();
  drawVerdict();
  drawFindings();
  drawResidentTables();
  drawProcesses();
  if (data.memory.leads) byId("overview").before(byId("resident"));
}
