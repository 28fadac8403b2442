// The data, the page's state, and small helpers. Text only ever enters the page as text nodes.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const state = { metric: data.metric, query: "", hidesNative: false };

// Indexes into a row's figures. The first four also have a base, a change and a margin.
const [LIVE_BYTES, LIVE_BLOCKS, ALLOCATED_BYTES, ALLOCATIONS, AT_PEAK, UNREACHABLE] = [0, 1, 2, 3, 4, 5];
const metrics = new Map(data.metrics.map(([at, label, whole]) => [at, { label, whole }]));
const shownMetrics = [...metrics.keys()];
const labelOf = (metric) => metrics.get(metric).label;
const isCount = (metric) => metric === LIVE_BLOCKS || metric === ALLOCATIONS;

/** Everything that the graph, the table and the buttons add up. */
const stacks = [...data.stacks, ...data.merged.map((row) => ({ ...row, merged: true, pid: row.entry === null ? null : row.pid }))];
/** What the rows stand for. */
const WORDS = data.of_holders
  ? { title: "Holders", column: "Holder", caller: "holder", stack: "path", frame: "step", root: "variable", search: "Search holders" }
  : { title: "Sites", column: "Caller", caller: "caller", stack: "stack", frame: "frame", root: "root", search: "Search names and pids" };
const MERGED = `[smaller ${WORDS.stack}s, merged]`;
const sumOf = (rows, metric = state.metric) => rows.reduce((sum, row) => sum + row.figures[metric], 0);
const hasStacks = shownMetrics.some((metric) => sumOf(stacks, metric) > 0);

const processNames = new Map(data.processes.map(({ pid, name }) => [pid, name]));
/** Pid 0 stands for many that have exited, and null for any. */
function processLabel(pid) {
  return pid ? `${processNames.get(pid) ?? "process"} (pid ${pid})` : processNames.get(pid) ?? "any process";
}

function fill(node, attributes, children = []) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  node.append(...children.flat(2).filter((child) => child));
  return node;
}
const el = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const shape = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const faint = (...children) => el("span", { class: "faint" }, ...children);
const swatch = (colour) => el("span", { class: "swatch", style: `background:${colour}` });
const badge = (trend) => trend && el("span", { class: `badge ${trend[0]}` }, trend[1]);
const listItems = (lines) => lines.map((line) => el("li", {}, line));

function replace(node, ...children) {
  node.replaceChildren();
  fill(node, {}, children);
}

function bytes(amount) {
  if (amount < 1024) return `${Math.round(amount)} B`;
  let unit = -1;
  do {
    amount /= 1024;
    unit++;
  } while (amount >= 1023.95 && unit < 5);
  // A tie goes to the even digit, as it does in the text report.
  const tenths = amount * 10;
  const rounded = tenths % 2 === 0.5 ? Math.floor(tenths) : Math.round(tenths);
  return `${(rounded / 10).toFixed(1)} ${"KMGTPE"[unit]}iB`;
}
const count = (amount) => amount.toLocaleString("en-US");
const counted = (amount, noun) => `${count(amount)} ${noun}${amount === 1 ? "" : "s"}`;
const about = data.sampled ? "~" : "";
const amountOf = (amount, metric = state.metric) => (isCount(metric) ? count(amount) : bytes(amount));
const figure = (amount, metric = state.metric) => (data.difference ? "+" : "") + about + amountOf(amount, metric);

function share(part, whole = metrics.get(state.metric).whole) {
  if (part === 0) return "0%";
  if (part >= whole) return "100%";
  return part < whole / 1000 ? "<0.1%" : `${Math.min((100 * part) / whole, 99.9).toFixed(1)}%`;
}

function time(ms) {
  const [size, unit] = [[864e5, "d"], [36e5, "h"], [6e4, "m"], [1e3, "s"]].find(([size]) => ms >= size) ?? [1, "ms"];
  return ms === 0 ? "0" : `${+(ms / size).toFixed(1)}${unit}`;
}

const allFrames = data.frames.map((parts) => {
  const [name, whole, source, offset, module, language] = parts.map((index) => data.strings[index]);
  const line = source.startsWith("node:") ? source : source.slice(source.lastIndexOf("/") + 1);
  // A script's function says little without its file, and one function may leak on two lines.
  const isScript = language !== "" && language !== "Go" && line !== "";
  const [label, key] = isScript ? [`${name} (${line})`, `${parts[1]} ${parts[2]}`] : [name, parts[1]];
  return { name, whole, source, line, offset, module, language, label, key, parts, match: false };
});
const libraryOf = (frame) => frame.module.split(", ")[0];
/** Such a function goes by the name of its file already. */
const isNameless = (frame) => frame.name.startsWith(`${libraryOf(frame)}+0x`) || frame.name.startsWith("0x");

/** What follows a caller's name: its line, or else where in which file it is. */
function placeOf(frame) {
  if (frame.line) return ` ${frame.line}`;
  return frame.module && !isNameless(frame) ? `${frame.offset} in ${libraryOf(frame)}` : "";
}

/** What follows a function's name in a stack. */
function whereOf(frame) {
  const file = isNameless(frame) ? frame.module.split(", ").slice(1).join(", ") : frame.module;
  return `${frame.offset}${frame.source && ` at ${frame.source}`}${file && ` (${file})`}`;
}

function callerOf(row) {
  const frame = allFrames[row.frames[row.caller]];
  if (!frame) return { name: row.merged ? MERGED : "[unknown]", place: "" };
  return { name: frame.name, place: placeOf(frame) };
}

/** The frames that all of a row's figures passed through. */
const framesOf = (row) => (row.summed ? row.frames.slice(row.caller, row.caller + 1) : row.frames);

/** A row of buttons of which one is pressed. */
function choice(id, labels, choose) {
  replace(byId(id), labels.map((label, at) => el("button", { click: () => choose(at) }, label)));
}

function press(id, chosen) {
  [...byId(id).children].forEach((button, at) => button.setAttribute("aria-pressed", at === chosen));
}

/** Runs `redraw`, and gives the focus back to whatever then has the same `data-key` within `container`. */
function keepingFocus(container, redraw) {
  const key = container.contains(document.activeElement) && document.activeElement.dataset.key;
  redraw();
  if (key) container.querySelector(`[data-key="${key}"]`)?.focus({ preventScroll: true });
}

const columnOf = (metric) => (metric === state.metric ? { class: "chosen" } : { "data-column": metric });

/** A heading that chooses its figure. */
const headingOf = (metric) => el("th", { ...columnOf(metric), ...(metric === state.metric && { "aria-sort": "descending" }) },
  el("button", { tabindex: -1, "data-key": `metric-${metric}`, click: () => chooseMetric(metric) }, labelOf(metric)));

/** Hides columns, the least needed first, until the table fits. The chosen figure stays, and an open row has the others. */
function fitColumns(table) {
  for (const column of [LIVE_BLOCKS, ALLOCATIONS, ALLOCATED_BYTES, AT_PEAK, UNREACHABLE, LIVE_BYTES, "process", "past"]) {
    if (table.parentNode.scrollWidth <= table.parentNode.clientWidth) break;
    for (const cell of table.querySelectorAll(`[data-column="${column}"]`)) cell.hidden = true;
  }
  for (const cell of table.querySelectorAll("[colspan]")) cell.colSpan = table.querySelectorAll("th:not([hidden])").length;
}

function showTip(event, lines) {
  const tip = byId("tip");
  replace(tip, lines.filter((line) => line).map((line) => el("div", {}, line)));
  tip.hidden = false;
  tip.style.left = "0";
  const below = event.clientY + 18 + tip.offsetHeight < innerHeight;
  tip.style.top = `${Math.max(0, below ? event.clientY + 18 : event.clientY - 10 - tip.offsetHeight)}px`;
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 24))}px`;
}
const hideTip = () => (byId("tip").hidden = true);
