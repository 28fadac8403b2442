// When two stacks look the same, and what follows a caller's name in the table.

/** The frames that an open row shows, by their places in the stack. */
function visiblePlaces(row) {
  const hides = state.hidesNative && row.frames.some((index) => allFrames[index].language);
  return [...row.frames.keys()].filter((at) => !hides || allFrames[row.frames[at]].language || at === row.caller);
}

/** The same for stacks that look the same. Those of the data differ until native frames are hidden. */
const lookOf = (() => {
  const [own, hidden, numbers] = [new Map(stacks.map((row, at) => [row, at])), new Map(), new Map()];
  return (row) => {
    if (!state.hidesNative || row.merged) return own.get(row);
    if (!hidden.has(row)) {
      const look = [row.entry, row.pid, row.incomplete, visiblePlaces(row).map((at) => row.frames[at])].join(" ");
      if (!numbers.has(look)) numbers.set(look, own.get(row));
      hidden.set(row, numbers.get(look));
    }
    return hidden.get(row);
  };
})();

/** One stack for each look, heaviest first. What is known of one stack alone does not hold for a sum. */
function distinctStacks(rows) {
  const value = (row) => row.figures[state.metric];
  const looks = new Map();
  for (const row of rows) {
    const [look, same] = [lookOf(row), looks.get(lookOf(row))];
    looks.set(look, same ? { ...same, figures: addLists([same.figures, row.figures]), ...NO_FACTS } : { ...row, look });
  }
  return [...looks.values()].filter(value).sort((a, b) => value(b) - value(a));
}
const NO_FACTS = { facts: [], trend: undefined, sizes: undefined, ages: undefined };

/** What a caller's stacks call, by their shares of the chosen figure. The limits are those of the text report. */
function callOf(rows) {
  const sums = new Map();
  for (const { calling, figures } of rows) sums.set(calling, (sums.get(calling) ?? 0) + figures[state.metric]);
  const [calling, part] = [...sums].reduce((best, other) => (other[1] > best[1] ? other : best));
  const [words, percent] = [data.strings[calling] ?? "", Math.floor((100 * part) / sumOf(rows))];
  if (part === sumOf(rows)) return words;
  const [, extent, call] = words.match(/^, (mostly |partly )?(calling .*)$/) ?? [];
  // Other stacks have come to a nameless caller by another way.
  if (!call) return "";
  return `, ${extent || percent <= 50 ? "partly " : percent < 90 ? "mostly " : ""}${call}`;
}

/** The frames at which a stack parts from the `others` of its caller: first those outward of the caller. */
function routeOf(row, others) {
  const wayOf = (stack) => {
    const places = visiblePlaces(stack);
    return [...places.filter((at) => at > stack.caller), ...places.filter((at) => at < stack.caller).reverse()].map((at) => stack.frames[at]);
  };
  const nameOf = (frame) => frame && frame.name + placeOf(frame);
  const [way, forks] = [wayOf(row), new Map()];
  for (const other of others.map(wayOf)) {
    const at = way.findIndex((index, at) => index !== other[at]);
    if (at < 0) continue;
    const frame = allFrames[way[at]];
    // Two calls can be on one line.
    if (nameOf(frame) === nameOf(allFrames[other[at]])) forks.set(at, frame.name + whereOf(frame));
    else if (!forks.has(at)) forks.set(at, nameOf(frame));
  }
  const names = [...forks].sort(([a], [b]) => a - b).map(([, name]) => name);
  return names.length ? `, via ${names.join(", ")}` : "";
}
