// Connects the controls, and the parts of the page that lead to each other.
function drawFigures() {
  press("metrics", shownMetrics.indexOf(state.metric));
  drawMatches();
  drawFlame();
  drawTable();
  drawDistributions();
  drawProcesses();
}

function chooseMetric(metric) {
  state.metric = metric;
  drawFigures();
  bringIntoView(bestMatch(), false);
}

/** A new search looks at the whole graph. */
function setQuery(query) {
  if (byId("search").value !== query) byId("search").value = query;
  search(query);
  table.limit = PAGE_ROWS;
  flame.zoom = flame.root;
}

/** Whoever is reading the table stays there. */
function searchAndShow(query) {
  const isAtTable = byId("sites-card").getBoundingClientRect().top < innerHeight / 2;
  setQuery(query);
  drawFigures();
  bringIntoView(bestMatch(), !isAtTable);
  if (isAtTable && byId("sites-card").getBoundingClientRect().bottom < innerHeight / 2) byId("sites-card").scrollIntoView();
}

function showCaller(entry, metric) {
  setQuery("");
  table.byCaller = true;
  table.open.set(callerKey(entry), null);
  chooseMetric(metrics.has(metric) ? metric : state.metric);
  focusRow(rowWithKey(callerKey(entry)), "start");
}

function showGraph(metric, query = "") {
  setQuery(query);
  chooseMetric(metric);
  makeCurrent(bestMatch(), true);
  byId("flame-card").scrollIntoView();
}

/** Under the chosen figure, or else the first under which there is something to see. */
function showMatches(query) {
  search(query);
  showGraph([state.metric, ...shownMetrics].find((metric) => sumOf(matchingStacks(), metric) > 0) ?? state.metric, query);
}

/** A click can zoom or scroll, so the second of a double click counts only if it is on the same button. */
function ignoreStrayClicks() {
  let pressed;
  addEventListener("click", (event) => {
    const button = event.target.closest("button");
    const identity = button?.dataset.key ?? button;
    if (event.detail < 2) pressed = identity;
    else if (!identity || identity !== pressed) event.stopPropagation();
  }, true);
}

function startExplorer() {
  // Where options leave stacks out, a button has the sum of those on the page and then that of the whole trace.
  const labels = shownMetrics.map((metric) => {
    const [listed, whole] = [sumOf(stacks, metric), metrics.get(metric).whole].map((amount) => figure(amount, metric));
    return [`${labelOf(metric)} `, el("b", {}, listed), listed !== whole && faint(` of ${whole}`)];
  });
  choice("metrics", labels, (at) => chooseMetric(shownMetrics[at]));
  byId("search").addEventListener("input", (event) => searchAndShow(event.target.value));
  byId("skip").addEventListener("click", () => focusRow(byId("sites").querySelector(".site"), "center"));
  addEventListener("keydown", (event) => {
    if (event.key === "/" && event.target !== byId("search") && !event.ctrlKey && !event.metaKey) {
      event.preventDefault();
      byId("search").focus();
    } else if (event.key === "Escape" && (state.query || flame.zoom !== flame.root)) {
      flame.current = flame.root;
      searchAndShow("");
    }
  });
  // Whatever is scrolled to must not end up under the bar.
  const bar = document.querySelector("nav");
  const clearBar = () => document.documentElement.style.setProperty("--bar", `${bar.offsetHeight}px`);
  new ResizeObserver(clearBar).observe(bar);
  byId("search").placeholder = `${WORDS.search}  ( / )`;
  search("");
  ignoreStrayClicks();
  startFlame();
  startTable();
}

byId("explorer").hidden = byId("skip").hidden = !hasStacks;
drawOverview();
if (hasStacks) {
  startExplorer();
  drawFigures();
} else {
  drawProcesses();
}
drawCharts();

// A phone's address bar changes only the height.
let drawnWidth = innerWidth;
addEventListener("resize", () => {
  if (innerWidth === drawnWidth) return;
  drawnWidth = innerWidth;
  drawCharts();
  if (hasStacks) drawFigures();
});
