// The data, the page's state, and small helpers. Text only ever enters the page as text nodes.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const state = { metric: data.metric, query: "" };

const METRICS = ["Live bytes", "Live blocks", "Allocated bytes", "Allocations"];
const shownMetrics = data.tracked ? [0, 1, 2, 3] : [2, 3];
const processNames = new Map(data.processes.map(([pid, name]) => [pid, name]));
const processLabel = (pid) => `${processNames.get(pid) ?? "process"} (pid ${pid})`;

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child));
  return node;
}
const el = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const shape = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function bytes(amount) {
  if (amount < 1024) return `${Math.round(amount)} B`;
  let unit = -1;
  do {
    amount /= 1024;
    unit++;
  } while (amount >= 1023.95 && unit < 5);
  return `${amount.toFixed(1)} ${"KMGTPE"[unit]}iB`;
}
const count = (amount) => amount.toLocaleString("en-US");
const counted = (amount, noun) => `${count(amount)} ${noun}${amount === 1 ? "" : "s"}`;
const about = data.sampled ? "~" : "";
const figure = (amount, metric = state.metric) =>
  (data.difference ? "+" : "") + about + (metric % 2 ? count(amount) : bytes(amount));

function share(part, whole = data.figures[state.metric]) {
  if (part === 0) return "0%";
  if (part >= whole) return "100%";
  return part < whole / 1000 ? "<0.1%" : `${Math.min((100 * part) / whole, 99.9).toFixed(1)}%`;
}

function time(ms) {
  const [size, unit] = [[864e5, "d"], [36e5, "h"], [6e4, "m"], [1e3, "s"]].find(([size]) => ms >= size) ?? [1, "ms"];
  return ms === 0 ? "0" : `${+(ms / size).toFixed(1)}${unit}`;
}

const frames = data.frames.map((parts) => {
  const [name, whole, source, module] = parts.map((index) => data.strings[index]);
  return { name, whole, source, module, nameId: parts[1], match: false };
});

/** Marks the frames that the query finds. */
function search(query) {
  state.query = query.trim().toLowerCase();
  const found = data.strings.map((text) => state.query !== "" && text.toLowerCase().includes(state.query));
  frames.forEach((frame, at) => (frame.match = data.frames[at].some((index) => found[index])));
}
const rowMatches = (row) => row.frames.some((index) => frames[index].match);

function callerOf(row) {
  const frame = frames[row.frames[row.caller]];
  if (!frame) return { name: "[unknown]", place: "" };
  const place = frame.source.startsWith("+") ? `${frame.source} in ${frame.module}` : frame.source.split("/").pop();
  return { name: frame.name, place };
}

const badge = (trend) => trend && el("span", { class: `badge ${trend[0]}` }, trend[1]);

/** A row of buttons of which one is pressed. */
function choice(id, labels, pressed, choose) {
  const buttons = labels.map((label, at) => el("button", { click: () => (press(at), choose(at)) }, label));
  const press = (chosen) => buttons.forEach((button, at) => button.setAttribute("aria-pressed", at === chosen));
  press(pressed);
  byId(id).replaceChildren(...buttons);
}

function showTip(event, lines) {
  const tip = byId("tip");
  tip.replaceChildren(...lines.filter((line) => line).map((line) => el("div", {}, line)));
  tip.hidden = false;
  tip.style.left = "0";
  const below = event.clientY + 18 + tip.offsetHeight < innerHeight;
  tip.style.top = `${below ? event.clientY + 18 : event.clientY - 10 - tip.offsetHeight}px`;
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 24))}px`;
}
const hideTip = () => (byId("tip").hidden = true);
