// The stacks as a tree. A node's children are worked out only once it is wide enough to draw them.

/** A box that stands for no code. */
const pseudoFrame = (() => {
  const known = new Map();
  return (name, pid) => {
    if (!known.has(name)) known.set(name, { name, whole: name, label: name, source: "", module: "", key: name, pseudo: true, pid });
    return known.get(name);
  };
})();

/** The boxes that a stack passes through, from the top of the graph down. */
function pathOf(row, inverted) {
  let path = framesOf(row).slice(inverted && !row.summed ? row.caller : 0).map((at) => allFrames[at]);
  if (state.hidesNative && path.length > 0) {
    path = path.filter((frame) => frame.language);
    if (path.length === 0) path.push(pseudoFrame("[native code]"));
  }
  if (row.merged) path.push(pseudoFrame(MERGED));
  else if (row.frames.length === 0) path.push(pseudoFrame("[unknown]"));
  else if (row.incomplete) path.push(pseudoFrame("[incomplete]"));
  if (!inverted) path.reverse();
  if (data.process_count > 1 && row.entry !== null) path.unshift(pseudoFrame(processLabel(row.pid), row.pid));
  return path;
}

const newNode = (frame, parent) =>
  ({ frame, parent, depth: parent ? parent.depth + 1 : 0, members: [], figures: [0, 0, 0, 0, 0, 0], places: new Set() });

function join(node, member) {
  node.members.push(member);
  for (const metric of shownMetrics) node.figures[metric] += member.row.figures[metric];
}

function childrenOf(node) {
  if (!node.children) {
    const children = new Map();
    for (const member of node.members) {
      const frame = member.path[node.depth];
      if (!frame) continue;
      if (!children.has(frame.key)) children.set(frame.key, newNode(frame, node));
      const child = children.get(frame.key);
      join(child, member);
      child.places.add(frame);
    }
    node.children = [...children.values()];
  }
  return node.children;
}

function buildTree(inverted) {
  const root = newNode(pseudoFrame("all"), null);
  for (const row of stacks) join(root, { row, path: pathOf(row, inverted) });
  return root;
}

/** Under the chosen figure: `below` is the part of the node whose stacks match, and `here` the part that matches at it. */
function matchesOf(node) {
  if (node.matches?.query !== state.query || node.matches.metric !== state.metric) {
    node.matches = { query: state.query, metric: state.metric, below: 0, here: 0 };
    for (const { row, path } of node.members) {
      if (!row.match) continue;
      const frame = path[node.depth - 1];
      node.matches.below += row.figures[state.metric];
      if (frame?.match || matchingPids.has(frame?.pid)) node.matches.here += row.figures[state.metric];
    }
  }
  return node.matches;
}
