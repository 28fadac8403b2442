// The flame graph. A node's children are worked out only once it is wide enough to draw them.
const ROW_HEIGHT = 20;
const NARROWEST_PX = 3;
const flame = { inverted: false, root: null, zoom: null, nodes: new WeakMap() };
const flameRows = [...data.stacks, ...data.merged];

/** Adds a box that stands for no code. */
const pseudoFrame = (() => {
  const known = new Map();
  return (name) => {
    if (!known.has(name)) known.set(name, { name, whole: name, source: "", module: "", nameId: name });
    return known.get(name);
  };
})();

/** The boxes that a row passes through, from the top of the graph down. */
function pathOf(row, index) {
  const path = row.frames.slice(flame.inverted ? row.caller : 0).map((at) => frames[at]);
  if (index >= data.stacks.length) path.push(pseudoFrame("[smaller stacks, merged]"));
  else if (row.incomplete) path.push(pseudoFrame("[incomplete]"));
  if (!flame.inverted) path.reverse();
  if (data.process_count > 1 && row.frames.length) path.unshift(pseudoFrame(processLabel(row.pid)));
  return path;
}

const newNode = (frame, parent) =>
  ({ frame, parent, depth: parent ? parent.depth + 1 : 0, members: [], figures: [0, 0, 0, 0], places: new Set() });

function join(node, member) {
  node.members.push(member);
  for (let at = 0; at < 4; at++) node.figures[at] += member.figures[at];
}

function childrenOf(node) {
  if (!node.children) {
    const children = new Map();
    for (const member of node.members) {
      const frame = member.path[node.depth];
      if (!frame) continue;
      if (!children.has(frame.nameId)) children.set(frame.nameId, newNode(frame, node));
      const child = children.get(frame.nameId);
      join(child, member);
      child.places.add(frame);
    }
    node.children = [...children.values()];
  }
  return node.children;
}

function buildFlame() {
  flame.root = flame.zoom = newNode(pseudoFrame("all"), null);
  flameRows.forEach((row, index) => join(flame.root, { figures: row.figures, path: pathOf(row, index) }));
}

/** One hue for each library, in a shade for each function. The first library met is the warm one. */
const colourOf = (() => {
  const hues = new Map();
  const HUES = [28, 205, 150, 265, 52, 180, 345, 95];
  const top = data.callers.toSorted((a, b) => b.figures[data.metric] - a.figures[data.metric])[0];
  const hue = (frame) => {
    const module = frame.module.split(",")[0];
    if (!hues.has(module)) hues.set(module, HUES[hues.size % HUES.length]);
    return hues.get(module);
  };
  if (top?.frames.length) hue(frames[top.frames[top.caller]]);
  return (frame) => {
    if (typeof frame.nameId === "string") return "#cdd2da";
    const shade = [...frame.name.slice(0, 40)].reduce((hash, c) => (hash * 31 + c.codePointAt(0)) % 997, 0);
    return `hsl(${hue(frame) + (shade % 15) - 7} 78% ${70 + (shade % 11)}%)`;
  };
})();

function drawFlame() {
  const value = (node) => node.figures[state.metric];
  while (flame.zoom.parent && value(flame.zoom) === 0) flame.zoom = flame.zoom.parent;
  const [graph, whole] = [byId("flame"), value(flame.zoom)];
  const pixels = graph.clientWidth;
  const boxes = document.createDocumentFragment();
  let deepest = 0;
  const box = (node, left, width, above) => {
    const match = [...node.places].some((frame) => frame.match);
    const label = node.parent ? node.frame.name : `all: ${figure(value(node))}`;
    const readable = width * pixels > 28;
    const div = el("div", {
      class: `frame${match ? " match" : ""}${above ? " above" : ""}`,
      style: `left:${100 * left}%;width:${100 * width}%;top:${node.depth * ROW_HEIGHT}px;background:${colourOf(node.frame)}`,
      ...(readable && { tabindex: 0, role: "button" }),
    }, readable && label);
    flame.nodes.set(div, node);
    boxes.append(div);
    deepest = Math.max(deepest, node.depth);
  };
  for (let node = flame.zoom.parent; node; node = node.parent) box(node, 0, 1, true);
  // Breadth first, so that a graph with too many boxes loses only its deepest rows, until one zooms.
  const queue = [[flame.zoom, 0]];
  for (const [node, start] of queue) {
    box(node, start, whole ? value(node) / whole : 1, false);
    let left = start;
    for (const child of childrenOf(node).filter(value).sort((a, b) => value(b) - value(a))) {
      if ((value(child) / whole) * pixels < NARROWEST_PX) break;
      if (queue.length < 6000) queue.push([child, left]);
      left += value(child) / whole;
    }
  }
  graph.style.height = `${(deepest + 1) * ROW_HEIGHT}px`;
  graph.classList.toggle("searching", state.query !== "");
  graph.replaceChildren(boxes);
  byId("reset").hidden = flame.zoom === flame.root;
  byId("flame-hint").textContent = queue.length < 6000 ? "Click a frame to zoom." : "Zoom in to see the deepest rows.";
}

function zoomTo(node) {
  if (!node) return;
  flame.zoom = node;
  hideTip();
  drawFlame();
}

function describe(event) {
  const node = flame.nodes.get(event.target);
  if (!node) return hideTip();
  const sources = [...new Set([...node.places].map((frame) => frame.source))].filter((source) => source);
  const where = sources.slice(0, 3).join(", ") + (sources.length > 3 ? ` and ${sources.length - 3} more` : "");
  const figures = shownMetrics.map((at) => `${METRICS[at]}: ${figure(node.figures[at], at)} (${share(node.figures[at], data.figures[at])})`);
  showTip(event, [node.frame.whole, where, node.frame.module, ...figures]);
}

function startFlame() {
  fill(byId("flame"), {
    click: (event) => zoomTo(flame.nodes.get(event.target)),
    keydown: (event) => event.key === "Enter" && zoomTo(flame.nodes.get(event.target)),
    mousemove: describe,
    mouseleave: hideTip,
  }, []);
  byId("reset").addEventListener("click", () => zoomTo(flame.root));
  choice("direction", ["From the root", "From the caller"], 0, (at) => {
    flame.inverted = at === 1;
    buildFlame();
    drawFlame();
  });
  buildFlame();
}
