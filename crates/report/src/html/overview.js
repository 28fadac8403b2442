// The parts that no choice changes: sentences, the verdict, findings and the callers over time.
const CALLER_COLOURS = ["#ec7b60", "#6196ec", "#f0b648", "#4db790", "#a482dc", "#4fbfd6"];

function drawText() {
  document.title = `${data.subject} · heaptrace`;
  const started = new Date(data.started_ms);
  const when = data.started_ms && !isNaN(started) && `${started.toISOString().slice(0, 19).replace("T", " ")} UTC`;
  const command = data.process_count === 1 && data.processes[0].command;
  byId("origin").textContent = [data.verdict ? "heaptrace why" : "heaptrace", when, command].filter((part) => part).join("  ·  ");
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

/** The page of `why` is its verdict, its panels and its notes. The trace that it rests on comes last. */
function drawVerdict() {
  byId("verdict").hidden = byId("trace-opening").hidden = !data.verdict;
  if (!data.verdict) return;
  const toTrace = hasStacks && el("button", { id: "to-trace", click: () => byId("trace").scrollIntoView() }, "Go to the flame graph and the stacks");
  replace(byId("verdict"), el("div", { class: "bar" }, el("h2", {}, "Verdict", badge(data.verdict)), toTrace), byId("answer"));
  byId("verdict").after(byId("warnings"));
  byId("trace").before(byId("about"));
  byId("about").hidden = byId("remarks").children.length === 0;
  byId("trace-opening").hidden = !hasStacks && data.omissions.length === 0;
  byId("trace-opening").append(byId("omissions"), el("ul", { class: "faint" }, listItems(data.trace_remarks)));
}

const runningHistoryOf = (row) => row.running ?? row.history;

/** Those that made the peak, however short it was, and then those that held most over the whole trace. */
function callersToDraw(ceiling) {
  const area = (row) => (runningHistoryOf(row) ?? []).reduce((sum, value) => sum + value, 0);
  const height = (row) => Math.max(row.figures[AT_PEAK], highest(runningHistoryOf(row) ?? []));
  const visible = data.callers.filter((row) => height(row) >= ceiling / 200);
  const byArea = visible.toSorted((a, b) => area(b) - area(a));
  const tall = visible.filter((row) => height(row) >= ceiling / 10).sort((a, b) => height(b) - height(a));
  const ofPeak = tall.filter((row) => row.figures[AT_PEAK] > 0).sort((a, b) => b.figures[AT_PEAK] - a.figures[AT_PEAK]);
  const chosen = [...new Set([...ofPeak.slice(0, 3), ...tall.slice(0, 2), ...byArea])].slice(0, CALLER_COLOURS.length);
  return byArea.filter((row) => chosen.includes(row));
}

function drawTimeline() {
  const { bytes: history = [], step_ms: step, peak: top, trend, caption } = data.history ?? {};
  const ceiling = Math.max(highest(history), top?.bytes ?? 0);
  byId("timeline").hidden = history.length < 2 || ceiling === 0;
  if (byId("timeline").hidden) return;
  const end = data.duration_ms;
  const regular = history.map((_, at) => (at === history.length - 1 ? end : Math.min(at * step, end)));
  // The peak is one more point, since it may fall between two.
  const peak = top ? regular.findIndex((ms, at) => ms > top.at_ms || at === regular.length - 1) : -1;
  const withPeak = (points, atPeak) => (peak < 0 ? points : points.toSpliced(peak, 0, atPeak));

  const bands = callersToDraw(ceiling).map((row, at) => {
    const { name, place } = callerOf(row);
    const pids = new Set(stacks.filter((stack) => stack.entry === row.entry).map((stack) => stack.pid));
    return {
      label: `${name}${place}${data.process_count > 1 && pids.size === 1 ? ` [${row.pid}]` : ""}`,
      colour: CALLER_COLOURS[at],
      values: withPeak(runningHistoryOf(row) ?? history.map(() => 0), row.figures[AT_PEAK]),
      click: () => showCaller(row.entry, [state.metric, AT_PEAK, ALLOCATED_BYTES].find((metric) => row.figures[metric] > 0)),
    };
  });
  const rest = withPeak(history, top?.bytes).map((total, at) => Math.max(0, bands.reduce((left, band) => left - band.values[at], total)));
  if (highest(rest) > 0) bands.push({ label: "the rest", colour: "var(--rest)", values: rest });
  const title = data.tracked ? `${labelOf(LIVE_BYTES)} by caller` : `${labelOf(ALLOCATED_BYTES)} so far, by caller`;
  const times = withPeak(regular, Math.min(top?.at_ms, end));
  drawBands(byId("timeline"), { title, trend, times, bands, peak, mark: about, caption });
}

function drawCharts() {
  drawTimeline();
  drawPanelCharts();
}

function drawOverview() {
  drawText();
  drawPanels();
  drawVerdict();
  drawFindings();
}
