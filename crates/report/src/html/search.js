// The search. It decides once for each stack, and the graph, the table and the line of matches all follow that.
const matchingPids = new Set();
const lowerStrings = data.strings.map((text) => text.toLowerCase());

/** A frame in each way that the page or the text report prints it. */
function spellingsOf(frame) {
  const names = frame.name === frame.whole ? [frame.name] : [frame.name, frame.whole];
  const endings = [placeOf(frame), whereOf(frame)];
  if (frame.line) endings.push(` at ${frame.line}`, ` in ${frame.line}`, ` (${frame.line})`, ` at ${frame.source}`);
  frame.spellings ??= names.flatMap((name) => endings.map((ending) => name + ending)).join("\n").toLowerCase();
  return frame.spellings;
}

/** Tells whether a text has the query. A line or an offset at its end counts only when it is whole. */
function finderOf(query) {
  const ending = /:\d+$/.test(query) ? "(?!\\d)" : /\+0x[\da-f]+$/.test(query) ? "(?![\\da-f])" : "";
  const pattern = new RegExp(query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&") + ending);
  return (text) => query !== "" && pattern.test(text);
}

/** A stack makes its call wholly, whatever part of its caller it is. */
const withoutExtent = (text) => text.replace(/, (mostly|partly) calling/, ", calling");

/** A pid counts only when it is whole, and a name only where it tells processes apart. */
function processMatches(pid, query) {
  const name = (processNames.get(pid) ?? "").toLowerCase();
  if (data.process_count > 1 && name.includes(query)) return true;
  const spellings = [processLabel(pid).toLowerCase(), `[${pid}]`, `[${name} ${pid}]`];
  return Boolean(query.match(/\d+/g)?.includes(`${pid}`)) && spellings.some((text) => text.includes(query));
}

/** The caller together with what it called, as in `load at db.py:7, calling execute in sqlite3`. */
function originMatches(row, isIn) {
  const frame = allFrames[row.frames[row.caller]];
  if (row.calling === undefined || !frame) return false;
  const places = [placeOf(frame), ` at ${frame.line}`];
  return places.some((place) => isIn(`${frame.name}${place}`.toLowerCase() + withoutExtent(lowerStrings[row.calling])));
}

/** Sets `match` in every frame and stack. With no query, no frame matches and every stack does. */
function search(typed) {
  state.query = typed.trim().toLowerCase().replace(/\s+/g, " ");
  // Among several processes a caller is printed with its pid.
  const [, query, onlyPid] = state.query.match(/^(.+) \[(?:\S+ )?(\d+)\]$/) ?? [null, state.query];
  const isIn = finderOf(withoutExtent(query));
  const inString = lowerStrings.map(isIn);
  const spansParts = /[ +]/.test(query);
  for (const frame of allFrames) {
    frame.match = frame.parts.some((index) => inString[index]) || (spansParts && isIn(spellingsOf(frame)));
  }
  matchingPids.clear();
  for (const pid of new Set(stacks.map((row) => row.pid))) {
    if (query !== "" && processMatches(pid, query)) matchingPids.add(pid);
  }
  for (const row of stacks) {
    const isFound = () => matchingPids.has(row.pid) || framesOf(row).some((index) => allFrames[index].match) ||
      (spansParts && originMatches(row, isIn)) || (row.merged && query.startsWith("[") && MERGED.startsWith(query));
    row.match = query === "" || ((!onlyPid || row.pid === +onlyPid) && Boolean(isFound()));
  }
}

const matchingStacks = () => stacks.filter((row) => row.match);

function hasMatch(query) {
  const current = state.query;
  search(query);
  const isFound = shownMetrics.some((metric) => sumOf(matchingStacks(), metric) > 0);
  search(current);
  return isFound;
}

function drawMatches() {
  const [line, found] = [byId("matched"), matchingStacks()];
  if (!state.query) return replace(line);
  if (sumOf(found) > 0) return replace(line, `Matches ${figure(sumOf(found))} (${share(sumOf(found))})`);
  const switchTo = (metric) => {
    chooseMetric(metric);
    byId("search").focus({ preventScroll: true });
  };
  const elsewhere = shownMetrics.filter((metric) => sumOf(found, metric) > 0).map((metric) =>
    el("button", { click: () => switchTo(metric) }, `${labelOf(metric)} `, el("b", {}, figure(sumOf(found, metric), metric))));
  replace(line, elsewhere.length ? `No match under “${labelOf(state.metric)}”. It matches under ` : `No ${WORDS.stack} matches.`, elsewhere);
}
