// node retained.js SNAPSHOT PATH… prints how many bytes would go with each path's object, by a heap snapshot.
// A path starts at a variable beside `shop`, or at `globalThis`.
"use strict";
const { snapshot, nodes, edges, strings } = JSON.parse(require("node:fs").readFileSync(process.argv[2], "utf8"));
const { node_fields: nodeFields, edge_fields: edgeFields, edge_types: edgeTypes } = snapshot.meta;
const field = (node, name) => nodes[node * nodeFields.length + nodeFields.indexOf(name)];

const firstEdges = [0];
for (let node = 0; node < snapshot.node_count; node++) firstEdges.push(firstEdges[node] + field(node, "edge_count"));

function eachEdge(node, visit) {
  for (let at = firstEdges[node] * edgeFields.length; at < firstEdges[node + 1] * edgeFields.length; at += edgeFields.length) {
    visit(edgeTypes[0][edges[at]], edges[at + 1], edges[at + 2] / nodeFields.length);
  }
}

function follow(node, wanted) {
  let found;
  eachEdge(node, (type, name, to) => {
    if (!["element", "hidden"].includes(type) && strings[name] === wanted) found = to;
  });
  // Newer versions keep a variable that can change in a cell.
  return found !== undefined && strings[field(found, "name")].includes("ContextCell") ? valueOfCell(found) : found;
}

function valueOfCell(cell) {
  let found = cell;
  eachEdge(cell, (_, __, to) => {
    if (!strings[field(to, "name")].startsWith("system /")) found = to;
  });
  return found;
}

function reachable(without) {
  const [seen, pending] = [new Uint8Array(snapshot.node_count), [0]];
  seen[0] = 1;
  if (without) seen[without] = 1;
  let bytes = 0;
  while (pending.length > 0) {
    const node = pending.pop();
    // The table of property names keeps none of them.
    if (strings[field(node, "name")] === "(Internalized strings)") continue;
    bytes += field(node, "self_size");
    eachEdge(node, (type, _, to) => {
      if (type === "weak" || seen[to]) return;
      seen[to] = 1;
      pending.push(to);
    });
  }
  return bytes;
}

function start(name) {
  for (let node = 0; node < snapshot.node_count; node++) {
    if (follow(node, name) !== undefined && follow(node, name === "audit" ? "globalThis" : "shop") !== undefined) return node;
  }
  throw new Error(`no ${name}`);
}

const whole = reachable();
const retained = (path) => {
  const steps = path.replace(/^holders\.js:|^globalThis\./, "").replace("<closure>", "context").split(".");
  return [path, whole - reachable(steps.reduce(follow, start(steps[0])))];
};
console.log(JSON.stringify(Object.fromEntries(process.argv.slice(3).map(retained))));
