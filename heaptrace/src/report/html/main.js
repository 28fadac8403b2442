// Fills in the sentences and connects the controls.
function drawText() {
  document.title = `${data.subject} · heaptrace`;
  const started = new Date(data.started_ms);
  const when = data.started_ms && !isNaN(started) && `${started.toISOString().slice(0, 19).replace("T", " ")} UTC`;
  const command = data.process_count === 1 && data.processes[0][2];
  byId("origin").textContent = ["heaptrace", when, command].filter((part) => part).join("  ·  ");
  byId("headline").textContent = data.headline;
  byId("answer").textContent = data.answer;
  byId("warnings").append(...data.warnings.map((line) => el("li", {}, line)));
  byId("remarks").append(...[...data.remarks, ...data.internal].map((line) => el("li", {}, line)));
  byId("findings").hidden = data.findings.length === 0;
  for (const [title, rows] of data.findings) {
    const items = rows.map(([value, caller]) => el("li", {}, el("b", {}, value), el("span", { class: "name", title: caller }, caller)));
    byId("findings").append(el("h2", {}, title), el("ul", {}, items));
  }
}

function drawProcesses() {
  byId("processes-card").hidden = data.process_count < 2 || data.difference;
  const unlisted = data.process_count - data.processes.length;
  byId("processes").append(
    el("tr", {}, el("th", {}, "Pid"), el("th", { class: "left" }, "Command"), shownMetrics.map((at) => el("th", {}, METRICS[at]))),
    ...data.processes.map(([pid, name, command, figures]) => el("tr", {},
      el("td", {}, `${pid}`),
      el("td", { class: "grow name" }, command || name),
      shownMetrics.map((at) => el("td", {}, figure(figures[at], at))))),
    unlisted ? el("tr", {}, el("td"), el("td", { class: "left faint" }, `and ${count(unlisted)} smaller ones`)) : "",
  );
}

function drawFigures() {
  const matched = state.query ? flameRows.filter(rowMatches).reduce((sum, row) => sum + row.figures[state.metric], 0) : 0;
  byId("matched").textContent = state.query && `Matches ${figure(matched)} (${share(matched)})`;
  drawFlame();
  drawTable();
  drawDistributions();
}

function setQuery(query) {
  search(query);
  table.limit = PAGE_ROWS;
  drawFigures();
}

const metricLabels = shownMetrics.map((at) => [METRICS[at], el("b", {}, figure(data.figures[at], at))]);
choice("metrics", metricLabels, shownMetrics.indexOf(state.metric), (at) => {
  state.metric = shownMetrics[at];
  drawFigures();
});
byId("search").addEventListener("input", (event) => setQuery(event.target.value));
addEventListener("keydown", (event) => {
  if (event.key === "/" && event.target !== byId("search")) {
    event.preventDefault();
    byId("search").focus();
  } else if (event.key === "Escape") {
    flame.zoom = flame.root;
    setQuery((byId("search").value = ""));
  }
});
addEventListener("resize", () => {
  byId("timeline").replaceChildren();
  drawTimeline();
  drawFlame();
});

drawText();
drawProcesses();
startFlame();
startTable();
drawFigures();
drawTimeline();
