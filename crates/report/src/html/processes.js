// The table of processes, ranked by the chosen figure.
const pidsWithStacks = new Set(stacks.filter((row) => shownMetrics.some((metric) => row.figures[metric] > 0)).map((row) => row.pid));

function drawProcesses() {
  byId("processes-card").hidden = data.process_count < 2 || data.difference;
  if (byId("processes-card").hidden) return;
  const columns = hasStacks ? shownMetrics : [];
  const cells = (figures) => columns.map((metric) => el("td", columnOf(metric), figure(figures[metric], metric)));
  const line = ({ pid, name, command, exited, count: users, figures }) => el("tr", {},
    el("td", {}, pid && pidsWithStacks.has(pid)
      ? el("button", { class: "link", title: "Show its stacks", click: () => showMatches(processLabel(pid)) }, `${pid}`)
      : el("span", { title: pid ? "This page has no stack of it" : "" }, `${pid || "-"}`)),
    el("td", { class: "grow name", title: command }, name, users > 1 && faint(` and ${count(users - 1)} more with this pid`),
      exited && faint(", exited"), command !== name && faint(`  ${command}`)),
    cells(figures));
  const ranked = data.processes.toSorted((a, b) => b.figures[state.metric] - a.figures[state.metric]);
  const [unlisted, theirFigures] = data.other_processes;
  keepingFocus(byId("processes"), () => replace(byId("processes"),
    el("tr", {}, el("th", {}, "Pid"), el("th", { class: "left" }, "Process"), columns.map(headingOf)),
    ranked.map(line),
    unlisted > 0 && el("tr", {}, el("td"), el("td", { class: "left faint" }, `${count(unlisted)} more`), cells(theirFigures))));
  fitColumns(byId("processes"));

  const partial = columns.filter((metric) => metric >= AT_PEAK && sumOf(stacks, metric) < metrics.get(metric).whole);
  replace(byId("processes-hint"), hasStacks && "Click a pid for its stacks.",
    partial.map((metric) => ` “${labelOf(metric)}” counts only the stacks on this page.`));
}
