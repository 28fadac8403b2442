// The ranked table. A row opens to show its stack.
const PAGE_ROWS = 25;
const table = { rows: data.callers, limit: PAGE_ROWS };

function detailOf(row, columns) {
  const [smallest, largest] = row.size.map(bytes);
  const facts = [
    smallest === largest ? `${smallest} each` : `${smallest} to ${largest} each`,
    row.temporary > 0 && `${about}${counted(row.temporary, "block")} freed at once`,
    row.stacks > 1 && `${count(row.stacks)} stacks merged, of which this is the heaviest`,
    ...(row.facts ?? []),
    row.incomplete && `incomplete stack: ${row.incomplete}`,
  ];
  const stack = row.frames.map((index, at) => {
    const { whole, source, module } = frames[index];
    const role = at < row.caller ? "faint" : at === row.caller ? "caller" : "";
    return el("li", {}, el("span", { class: role }, whole), el("span", { class: "faint" }, ` ${source} ${module && `(${module})`}`));
  });
  const charts = [histogram("Live blocks by size", row.sizes, bytes), histogram("Live blocks by age", row.ages, time)];
  return el("tr", { class: "detail" }, el("td", { colspan: columns },
    el("p", {}, facts.filter((fact) => fact).join("; ")),
    el("ol", {}, stack),
    el("div", { class: "columns" }, charts)));
}

function rowOf(row, rank, hasHistory) {
  const { name, place } = callerOf(row);
  const value = row.figures[state.metric];
  const margin = (at) => row.margins && at === state.metric && value > 0 &&
    el("span", { class: "faint" }, ` ±${Math.ceil((100 * row.margins[at]) / value)}%`);
  const toggle = () => {
    const open = line.getAttribute("aria-expanded") === "true";
    line.setAttribute("aria-expanded", !open);
    if (open) line.nextSibling.remove();
    else line.after(detailOf(row, line.children.length));
  };
  const keydown = (event) => event.key === "Enter" && toggle();
  const line = el("tr", { class: "site", tabindex: 0, "aria-expanded": false, click: toggle, keydown },
    el("td", { class: "faint" }, `${rank}`),
    el("td", { class: "grow name" }, name, el("span", { class: "faint" }, ` ${place}`)),
    data.process_count > 1 && el("td", { class: "left" }, row.processes ? `${count(row.processes)} processes` : processLabel(row.pid)),
    el("td", { class: "share", style: `--share:${(100 * value) / (data.figures[state.metric] || 1)}%` }, share(value)),
    shownMetrics.map((at) => el("td", {}, figure(row.figures[at], at), margin(at))),
    hasHistory && [el("td", {}, row.history && sparkline(row.history)), el("td", { class: "left" }, badge(row.trend))]);
  return line;
}

function drawTable() {
  const value = (row) => row.figures[state.metric];
  const ranked = table.rows.filter(value).sort((a, b) => value(b) - value(a)).map((row, at) => [row, at + 1]);
  const found = state.query ? ranked.filter(([row]) => rowMatches(row)) : ranked;
  const hasHistory = Boolean(data.history);
  const heading = (at) => el("th", at === state.metric ? { "aria-sort": "descending" } : {},
    el("button", { click: () => byId("metrics").children[shownMetrics.indexOf(at)].click() }, METRICS[at]));
  byId("sites").tHead.replaceChildren(el("tr", {},
    el("th", {}, "#"),
    el("th", { class: "left" }, "Caller"),
    data.process_count > 1 && el("th", { class: "left" }, "Process"),
    el("th", {}, "Share"),
    shownMetrics.map(heading),
    hasHistory && el("th", { class: "left", colspan: 2 }, "Over time")));
  const shown = found.slice(0, table.limit);
  byId("sites").tBodies[0].replaceChildren(...shown.map(([row, rank]) => rowOf(row, rank, hasHistory)));
  const zero = table.rows.length - ranked.length;
  const searched = table.rows === data.callers ? " whose heaviest stack matches" : " that match";
  byId("table-count").textContent = `${count(shown.length)} of ${count(found.length)}${state.query && searched}` +
    `${zero ? `; ${count(zero)} more with no ${METRICS[state.metric].toLowerCase()}` : ""}. Click one for its stack.`;
  byId("more").hidden = shown.length === found.length;
}

function startTable() {
  choice("grouping", ["By caller", "By stack"], 0, (at) => {
    table.rows = at ? data.stacks : data.callers;
    table.limit = PAGE_ROWS;
    drawTable();
  });
  byId("more").addEventListener("click", () => {
    table.limit += 4 * PAGE_ROWS;
    drawTable();
  });
}
