// What an open row of the table shows: all its figures, and one of its stacks at a time.

function stackOf(row) {
  const lines = visiblePlaces(row).map((at) => {
    const frame = allFrames[row.frames[at]];
    const role = at < row.caller ? "faint" : at === row.caller ? "caller" : "";
    const classes = `${frame.language ? "runtime" : ""} ${frame.match ? "match" : ""}`;
    return el("li", { class: classes }, el("span", { class: role }, frame.whole), faint(whereOf(frame)));
  });
  const hidden = row.frames.length - lines.length;
  const remarks = [
    hidden > 0 && `${counted(hidden, "native frame")} hidden`,
    row.incomplete && `[incomplete stack: ${row.incomplete}]`,
    row.merged && `${counted(row.stacks, `small ${WORDS.stack}`)} merged, whose other ${WORDS.frame}s are only in the JSON profile`,
    row.summed && `${counted(row.stacks, "stack")} merged when the profile was saved, of which this is the heaviest`,
  ];
  return [el("ol", {}, lines), remarks.map((text) => text && el("p", { class: "faint" }, text))];
}

/** Says which of the line's stacks is shown, and turns to the others. */
function pagerOf(line, at) {
  const { length } = line.stacks;
  const turn = (label, step, name) => el("button", {
    "aria-label": name,
    "data-key": `${line.key}/${step}`,
    click() {
      table.open.set(line.key, line.stacks[(at + step + length) % length].look);
      drawTable();
    },
  }, label);
  const { figures, pid } = line.stacks[at];
  const whose = line.pids.size > 1 ? `, in ${processLabel(pid)}` : "";
  const part = `${figure(figures[state.metric])} (${share(figures[state.metric], line.figures[state.metric])})`;
  return el("p", { class: "pager" }, turn("‹", -1, "Previous stack"), turn("›", 1, "Next stack"),
    el("span", {}, `Stack ${count(at + 1)} of ${count(length)}${state.query && " that match"}: ${part}${whose}`));
}

function detailOf(line, columns) {
  const at = Math.max(0, line.stacks.findIndex(({ look }) => look === table.open.get(line.key)));
  // What is known of a whole caller does not hold for the part of it that a search finds.
  const subject = line.whole ?? line.stacks[at];
  const figures = shownMetrics.map((metric) => {
    const before = data.difference && line.figures[metric] > 0 && faint(` from ${amountOf(beforeOf(line, metric), metric)}`);
    return el("span", {}, `${labelOf(metric)}: ${figure(line.figures[metric], metric)}`, before, changeOf(line, metric));
  });
  const facts = [...subject.facts.map((index) => data.strings[index]), subject.trend?.[1]].filter((fact) => fact);
  const [factLine, pager] = [el("p", {}, facts.join("; ")), line.stacks.length > 1 && pagerOf(line, at)];
  const process = data.process_count > 1 && line.pids.size === 1 && el("span", {}, processLabel(line.stacks[0].pid));
  return el("tr", { class: "detail" }, el("td", { colspan: columns }, el("div", {},
    el("p", { class: "figures" }, figures, process),
    line.whole ? [factLine, pager] : [pager, factLine],
    stackOf(line.stacks[at]),
    el("div", { class: "columns" }, liveHistograms(subject.sizes, subject.ages)))));
}
