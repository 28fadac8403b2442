// The flame graph. It is one stop for Tab, and the arrow keys move within it.
const ROW_HEIGHT = 20;
const NARROWEST_PX = 3;
const READABLE_PX = 28;
const MOST_BOXES = 6000;
const RUNTIME_HUE = 135;
const languages = [...new Set(allFrames.map((frame) => frame.language))].filter((language) => language);
// `current` is the node that has the focus, or would get it. `boxes` has those that are drawn, row by row.
const flame = { inverted: false, onlyMatches: false, root: null, zoom: null, current: null, boxes: new Map(), nodes: new WeakMap() };

/** One hue for each library, in a shade for each function. The top caller's is the warm one, and green is a runtime's. */
const colourOf = (() => {
  const hues = new Map();
  const HUES = languages.length ? [28, 205, 255, 45, 355, 225] : [28, 205, 150, 255, 52, 180, 355, 95];
  const hue = (frame) => {
    if (frame.language) return RUNTIME_HUE;
    if (!hues.has(libraryOf(frame))) hues.set(libraryOf(frame), HUES[hues.size % HUES.length]);
    return hues.get(libraryOf(frame));
  };
  const top = data.callers.toSorted((a, b) => b.figures[data.metric] - a.figures[data.metric])[0];
  if (top?.frames.length) hue(allFrames[top.frames[0]]);
  return (frame) => {
    if (frame.pseudo) return "#cdd2da";
    const shade = [...frame.name.slice(0, 40)].reduce((hash, c) => (hash * 31 + c.codePointAt(0)) % 997, 0);
    return `hsl(${hue(frame) + (shade % 15) - 7} ${frame.language ? 52 : 78}% ${72 + (shade % 10)}%)`;
  };
})();

function rebuildFlame() {
  flame.root = flame.zoom = flame.current = buildTree(flame.inverted);
  press("direction", flame.inverted ? 1 : 0);
  byId("hide-native").setAttribute("aria-pressed", state.hidesNative);
}

function boxOf(node, left, width, label, isAbove) {
  const matches = state.query && matchesOf(node);
  const isDim = isAbove || (matches && matches.below === 0);
  const box = el("div", {
    class: `frame${matches?.here > 0 ? " match" : ""}${isDim ? " dim" : ""}${node.frame.language ? " runtime" : ""}`,
    style: `left:${100 * left}%;width:${100 * width}%;top:${node.depth * ROW_HEIGHT}px;--fill:${colourOf(node.frame)}`,
    role: "button",
    tabindex: -1,
  }, label);
  if (!label) box.setAttribute("aria-label", node.frame.label);
  flame.nodes.set(box, node);
  flame.boxes.set(node, box);
  return box;
}

function drawFlame() {
  const graph = byId("flame");
  const pixels = graph.clientWidth;
  const hadFocus = graph.contains(document.activeElement) || document.activeElement === byId("reset");
  const full = (node) => node.figures[state.metric];
  const matched = (node) => matchesOf(node).below;
  const isFound = state.query !== "" && matched(flame.root) > 0;
  while (flame.zoom.parent && (isFound ? matched : full)(flame.zoom) === 0) flame.zoom = flame.zoom.parent;
  // Matches that would be too narrow to read get the graph to themselves.
  const areTiny = isFound && (matched(flame.zoom) / full(flame.zoom)) * pixels < READABLE_PX;
  const onlyMatches = isFound && (flame.onlyMatches || areTiny);
  const value = onlyMatches ? matched : full;
  const whole = value(flame.zoom);

  flame.boxes.clear();
  const boxes = document.createDocumentFragment();
  const add = (node, left, width, isAbove) => {
    const label = node.parent ? node.frame.label : `${onlyMatches ? "matches" : "all"}: ${figure(value(node))}`;
    const box = boxOf(node, left, width, width * pixels > READABLE_PX && label, isAbove);
    // A box stands for all the lines of a function, of which only some may match.
    if (state.query) box.style.setProperty("--part", `${(100 * matchesOf(node).here) / (value(node) || 1)}%`);
    boxes.append(box);
  };
  const ancestors = [];
  for (let node = flame.zoom.parent; node; node = node.parent) ancestors.unshift(node);
  for (const node of ancestors) add(node, 0, 1, true);
  // Breadth first, so that a graph with too many boxes loses only its deepest rows, until one zooms.
  const queue = [[flame.zoom, 0]];
  for (const [node, start] of queue) {
    add(node, start, whole ? value(node) / whole : 1, false);
    let left = start;
    for (const child of childrenOf(node).filter(value).sort((a, b) => value(b) - value(a))) {
      if ((value(child) / whole) * pixels < NARROWEST_PX) break;
      if (queue.length < MOST_BOXES) queue.push([child, left]);
      left += value(child) / whole;
    }
  }
  graph.style.height = `${(queue.at(-1)[0].depth + 1) * ROW_HEIGHT}px`;
  graph.replaceChildren(boxes);

  byId("reset").hidden = flame.zoom === flame.root;
  Object.assign(fill(byId("only-matches"), { "aria-pressed": onlyMatches }), { hidden: !isFound, disabled: areTiny });
  byId("flame-hint").textContent =
    queue.length < MOST_BOXES ? `Click a ${WORDS.frame} to zoom, or use the arrow keys and Enter.` : "Zoom in to see the deepest rows.";
  makeCurrent(flame.boxes.has(flame.current) ? flame.current : flame.zoom, hadFocus);
  showFigures(hadFocus ? flame.current : flame.zoom);
}

function makeCurrent(node, takesFocus) {
  flame.boxes.get(flame.current)?.setAttribute("tabindex", -1);
  flame.current = node;
  flame.boxes.get(node).setAttribute("tabindex", 0);
  if (takesFocus) flame.boxes.get(node).focus({ preventScroll: true });
}

/** Scrolls the graph so that the node is near its top, with its callees below, and the page too unless told not to. */
function bringIntoView(node, scrollsPage = true) {
  const scroller = byId("flame-scroll");
  const top = node.depth * ROW_HEIGHT;
  scroller.scrollTop = top < scroller.clientHeight / 3 ? 0 : top - 3 * ROW_HEIGHT;
  if (scrollsPage) byId("flame-card").scrollIntoView({ block: "nearest" });
}

/** The widest box that matches, or else the zoomed one. */
function bestMatch() {
  const here = (node) => (state.query && node.depth >= flame.zoom.depth ? matchesOf(node).here : 0);
  return [...flame.boxes.keys()].reduce((best, node) => (here(node) > here(best) ? node : best), flame.zoom);
}

function zoomTo(node) {
  if (!node) return;
  flame.boxes.get(flame.current)?.setAttribute("tabindex", -1);
  flame.zoom = flame.current = node;
  hideTip();
  drawFlame();
  bringIntoView(node === flame.root ? bestMatch() : flame.zoom);
  if (byId("flame").contains(document.activeElement)) document.activeElement.scrollIntoView({ block: "nearest" });
}

/** A node's name, its places, and a text for each figure. */
function describe(node) {
  const sources = [...new Set([...node.places].map((frame) => frame.source))].filter((source) => source);
  const where = sources.slice(0, 3).join(", ") + (sources.length > 3 ? ` and ${sources.length - 3} more` : "");
  const figures = shownMetrics.map((at) => `${labelOf(at)}: ${figure(node.figures[at], at)} (${share(node.figures[at], metrics.get(at).whole)})`);
  if (state.query) figures.push(`Matching: ${figure(matchesOf(node).below)}`);
  return { name: node.frame.whole, where: [where, node.frame.module].filter((part) => part).join(" · "), figures };
}

function showFigures(node) {
  const { name, where, figures } = describe(node);
  replace(byId("frame-figures"),
    el("div", { class: "name", title: name }, el("b", {}, name), faint(` ${where}`)),
    el("div", { class: "figures" }, figures.map((text, at) => el(shownMetrics[at] === state.metric ? "b" : "span", {}, text))));
}

function onFlameKey(event) {
  const node = flame.nodes.get(event.target);
  if (!node || event.altKey || event.ctrlKey || event.metaKey) return;
  const drawn = [...flame.boxes.keys()];
  const row = drawn.filter((other) => other.depth === node.depth);
  const moves = {
    ArrowUp: node.parent,
    ArrowDown: drawn.find((other) => other.parent === node),
    ArrowLeft: row[row.indexOf(node) - 1],
    ArrowRight: row[row.indexOf(node) + 1],
    Home: row[0],
    End: row.at(-1),
  };
  const zooms = { Enter: node, " ": node, Backspace: flame.zoom.parent };
  if (!(event.key in moves || event.key in zooms)) return;
  event.preventDefault();
  zoomTo(zooms[event.key]);
  if (moves[event.key]) {
    makeCurrent(moves[event.key], true);
    showFigures(flame.current);
    flame.boxes.get(flame.current).scrollIntoView({ block: "nearest" });
  }
}

function startFlame() {
  fill(byId("flame"), {
    click: (event) => zoomTo(flame.nodes.get(event.target)),
    keydown: onFlameKey,
    // Under a mouse button the line must not change, or the graph would move before the click.
    focusin: (event) => event.target.matches(":focus-visible") && showFigures(flame.nodes.get(event.target)),
    mousemove(event) {
      if (!flame.nodes.has(event.target)) return hideTip();
      const { name, where, figures } = describe(flame.nodes.get(event.target));
      showTip(event, [name, where, ...figures]);
    },
    mouseleave: hideTip,
  });
  const redraw = () => {
    drawFlame();
    bringIntoView(bestMatch(), false);
  };
  byId("reset").addEventListener("click", () => zoomTo(flame.root));
  byId("only-matches").addEventListener("click", () => {
    flame.onlyMatches = !flame.onlyMatches;
    redraw();
  });
  byId("hide-native").hidden = languages.length === 0;
  byId("hide-native").addEventListener("click", () => {
    state.hidesNative = !state.hidesNative;
    rebuildFlame();
    redraw();
    drawTable();
  });
  replace(byId("languages"), languages.length > 0 && [swatch(`hsl(${RUNTIME_HUE} 52% 72%)`), languages.join(", ")]);
  choice("direction", [`From the ${WORDS.root}`, `From the ${WORDS.caller}`], (at) => {
    flame.inverted = at === 1;
    rebuildFlame();
    redraw();
  });
  rebuildFlame();
}
