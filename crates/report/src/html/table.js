// The ranked table. Each line sums the stacks that match: those of one caller, or just one.
const PAGE_ROWS = 25;
// `open` has the keys of the open lines, each with the look of the stack that was turned to. `current` is the one that Tab stops at.
const table = { byCaller: true, limit: PAGE_ROWS, open: new Map(), current: null };
const callers = new Map(data.callers.map((row) => [row.entry, row]));
const callerKey = (entry) => `caller-${entry}`;

/** Element by element. A missing list counts as zeros. */
function addLists(lists, add = (a, b) => a + b) {
  const known = lists.filter((list) => list);
  return known.length ? known.reduce((sums, list) => sums.map((sum, at) => add(sum, list[at]))) : undefined;
}

/** The lines that have something under the chosen figure, in rank order, and how many others there are. */
function rankedLines() {
  const groups = new Map();
  for (const row of stacks) {
    const key = table.byCaller ? callerKey(row.entry) : `stack-${lookOf(row)}`;
    if (!groups.has(key)) groups.set(key, { key, members: [], isWhole: true });
    if (row.match) groups.get(key).members.push(row);
    else groups.get(key).isWhole = false;
  }
  const found = [...groups.values()].filter(({ members }) => members.length > 0);
  for (const group of found) group.value = sumOf(group.members);
  const ranked = found.filter(({ value }) => value > 0).sort((a, b) => b.value - a.value);
  return [ranked, found.length - ranked.length];
}

function lineOf({ key, members, isWhole }) {
  const sums = (field, add) => addLists(members.map((row) => row[field]), add);
  const whole = table.byCaller && isWhole ? callers.get(members[0].entry) : undefined;
  const counting = distinctStacks(members);
  const single = whole ?? (members.length === 1 ? members[0] : {});
  return {
    key, members, whole,
    stacks: counting,
    pids: new Set(counting.map((row) => row.pid)),
    figures: sums("figures"),
    change: sums("change"),
    margins: whole?.margins ?? sums("margins", Math.hypot),
    history: whole?.history ?? sums("history"),
    trend: single.trend,
  };
}

/** In a difference: what the whole caller had in the base, or else those of its stacks that grew in this figure. */
const beforeOf = (line, metric) => line.whole?.base?.[metric] ??
  line.members.reduce((sum, row) => sum + (row.figures[metric] > 0 ? row.base?.[metric] ?? 0 : 0), 0);

function changeOf(line, metric) {
  const change = line.change?.[metric];
  return change !== undefined && faint(` (${change < 0 ? "-" : "+"}${amountOf(Math.abs(change), metric)})`);
}

/** `others` are the stacks from which its name must tell it apart. */
function rowOf(line, rank, others) {
  const [heaviest] = line.stacks;
  const { name, place } = callerOf(heaviest);
  const siblings = others.filter((row) => row.entry === heaviest.entry && row.pid === heaviest.pid && !row.merged);
  const more = callOf(line.members) + routeOf(heaviest, siblings);
  const value = line.figures[state.metric];
  const cell = (metric) => {
    const isChosen = metric === state.metric;
    const margin = isChosen && line.margins?.[metric] !== undefined && faint(` ±${Math.ceil((100 * line.margins[metric]) / value)}%`);
    return [
      el("td", columnOf(metric), figure(line.figures[metric], metric), margin, isChosen && changeOf(line, metric)),
      isChosen && data.difference && el("td", { class: "before faint" }, amountOf(beforeOf(line, metric), metric)),
    ];
  };
  const row = el("tr", { class: "site", tabindex: -1, "data-key": line.key, "aria-expanded": table.open.has(line.key) },
    el("td", { class: "faint rank" }, `${rank}`),
    el("td", { class: "grow name", title: name + place + more }, el("span", {}, name, faint(place + more))),
    data.process_count > 1 && el("td", { class: "left process", "data-column": "process" }, line.pids.size > 1 ? `${count(line.pids.size)} processes` : processLabel(heaviest.pid)),
    el("td", { class: "share", style: `--share:${(100 * value) / (metrics.get(state.metric).whole || 1)}%` }, share(value)),
    shownMetrics.map(cell),
    data.history && el("td", { class: "left past", "data-column": "past" }, el("div", {}, line.history && sparkline(line.history), badge(line.trend))));
  return table.open.has(line.key) ? [row, detailOf(line, row.children.length)] : row;
}

function headOf() {
  const heading = (metric) => [headingOf(metric), metric === state.metric && data.difference && el("th", {}, "Before")];
  return el("tr", {},
    el("th", { class: "rank" }, "#"),
    el("th", { class: "left" }, WORDS.column),
    data.process_count > 1 && el("th", { class: "left", "data-column": "process" }, "Process"),
    el("th", { class: "share" }, "Share"),
    shownMetrics.map(heading),
    data.history && el("th", { class: "left past", "data-column": "past" }, "Over time"));
}

const rowWithKey = (key) => byId("sites").querySelector(`.site[data-key="${key}"]`);

function drawTable() {
  const [ranked, empty] = rankedLines();
  // An open line stays, however far down it has moved.
  const shown = ranked.map((group, at) => [group, at + 1]).filter(([{ key }, rank]) => rank <= table.limit || table.open.has(key));
  const listedStacks = table.byCaller ? [] : shown.map(([{ members }]) => members[0]);
  keepingFocus(byId("sites"), () => {
    replace(byId("sites").tHead, ranked.length > 0 && headOf());
    replace(byId("sites").tBodies[0], shown.map(([group, rank]) => rowOf(lineOf(group), rank, listedStacks)));
  });
  fitColumns(byId("sites"));
  (rowWithKey(table.current) ?? byId("sites").querySelector(".site"))?.setAttribute("tabindex", 0);
  press("grouping", table.byCaller ? 0 : 1);

  const noun = table.byCaller ? WORDS.caller : WORDS.stack;
  const sum = ranked.reduce((sum, { value }) => sum + value, 0);
  const listed = shown.length < ranked.length ? `, of which ${count(shown.length)} are listed` : "";
  const others = `${count(empty)} more ${data.difference ? "did not grow" : "with nothing"} under “${labelOf(state.metric)}”`;
  byId("table-count").textContent = `${counted(ranked.length, noun)} with ${figure(sum)}${state.query && ` in the ${WORDS.stack}s that match`}${listed}` +
    `${empty ? `; ${others}` : ""}.${ranked.length ? ` Click one for its ${WORDS.stack}.` : ""}`;
  byId("more").hidden = shown.length === ranked.length;
}

function focusRow(row, block = "nearest") {
  if (!row) return;
  byId("sites").querySelector('.site[tabindex="0"]')?.setAttribute("tabindex", -1);
  table.current = row.dataset.key;
  row.setAttribute("tabindex", 0);
  row.focus({ preventScroll: true });
  row.scrollIntoView({ block });
}

function toggleRow({ dataset: { key } }) {
  if (!table.open.delete(key)) table.open.set(key, null);
  drawTable();
  focusRow(rowWithKey(key));
}

function onTableKey(event) {
  if (!event.target.matches(".site") || event.altKey || event.ctrlKey || event.metaKey) return;
  const rows = [...byId("sites").querySelectorAll(".site")];
  const at = rows.indexOf(event.target);
  const moves = { ArrowUp: rows[at - 1], ArrowDown: rows[at + 1], Home: rows[0], End: rows.at(-1) };
  if (event.key in moves) focusRow(moves[event.key]);
  else if (event.key === "Enter" || event.key === " ") toggleRow(event.target);
  else return;
  event.preventDefault();
}

function startTable() {
  byId("sites-title").textContent = WORDS.title;
  // A holder has one path.
  byId("grouping").hidden = data.of_holders;
  choice("grouping", ["By caller", "By stack"], (at) => {
    Object.assign(table, { byCaller: at === 0, limit: PAGE_ROWS });
    drawTable();
  });
  fill(byId("sites"), {
    click: (event) => event.target.closest(".site") && toggleRow(event.target.closest(".site")),
    keydown: onTableKey,
  });
  byId("more").addEventListener("click", () => {
    const firstNew = table.limit;
    table.limit += 4 * PAGE_ROWS;
    drawTable();
    focusRow(byId("sites").querySelectorAll(".site")[firstNew]);
  });
}
