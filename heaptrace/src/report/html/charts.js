// Memory over time, and blocks by size and age.
const SERIES_COLOURS = ["#e8684a", "#4c86e8", "#f0b13c", "#3fae86", "#9a72d8"];

/** The largest values that a chart's bands and lines reach. */
const highest = (points) => Math.max(0, ...points);

function drawTimeline() {
  const total = data.history?.bytes ?? [];
  byId("timeline-card").hidden = total.length < 2 || highest(total) === 0;
  if (byId("timeline-card").hidden) return;
  const title = data.tracked ? "Live memory over time" : "Bytes allocated so far";
  byId("timeline-title").replaceChildren(title, badge(data.trend) ?? "");

  const area = (row) => row.history.reduce((sum, value) => sum + value, 0);
  const top = data.callers.filter((row) => row.history).map((row) => [area(row), row]);
  const series = top.sort((a, b) => b[0] - a[0]).slice(0, SERIES_COLOURS.length).map(([, row]) => row);
  const swatch = (colour) => el("span", { class: "swatch", style: `background:${colour}` });
  const label = (row) => [callerOf(row).name, callerOf(row).place, data.process_count > 1 ? `[${row.pid}]` : ""].join(" ");

  const [width, height, left, right, above, below] = [byId("timeline").clientWidth, 180, 66, 14, 10, 20];
  const end = Math.max(data.duration_ms, 1);
  const ceiling = Math.max(highest(total), data.peak?.bytes ?? 0);
  const timeOf = (at) => (at === total.length - 1 ? end : Math.min(at * data.history.step_ms, end));
  const x = (ms) => left + (ms / end) * (width - left - right);
  const y = (amount) => height - below - (amount / ceiling) * (height - above - below);
  const line = (points) => points.map((amount, at) => `${x(timeOf(at))},${y(amount)}`);
  const chart = shape("svg", { width, height, role: "img", "aria-label": title });

  const byteStep = 2 ** Math.max(0, Math.ceil(Math.log2(ceiling / 5)));
  for (let amount = 0; amount <= ceiling; amount += byteStep) {
    chart.append(
      shape("line", { class: "grid", x1: left, x2: width - right, y1: y(amount), y2: y(amount) }),
      shape("text", { x: left - 8, y: y(amount) + 4, "text-anchor": "end" }, bytes(amount).replace(".0", "")),
    );
  }
  const steps = [1, 10, 50, 100, 200, 500, 1e3, 2e3, 5e3, 1e4, 3e4, 6e4, 12e4, 3e5, 6e5, 18e5, 36e5, 108e5, 432e5, 864e5];
  const timeStep = steps.find((step) => end / step <= width / 80) ?? end / 4;
  for (let ms = 0; ms <= end; ms += timeStep) {
    chart.append(shape("text", { x: x(ms), y: height - 4, "text-anchor": "middle" }, time(ms)));
  }

  let floor = total.map(() => 0);
  const band = (roof, attributes) => {
    chart.append(shape("polygon", { points: [...line(roof), ...line(floor).reverse()].join(" "), ...attributes }));
    floor = roof;
  };
  series.forEach((row, at) => band(floor.map((sum, i) => sum + row.history[i]), { fill: SERIES_COLOURS[at], opacity: 0.85 }));
  const hasRest = total.some((amount, at) => amount > floor[at]);
  band(total, { class: "rest" });
  chart.append(shape("polyline", { class: "total", points: line(total).join(" ") }));
  if (data.peak) {
    const [cx, cy] = [x(data.peak.at_ms), y(data.peak.bytes)];
    const side = cx > width / 2 ? { x: cx - 10, "text-anchor": "end" } : { x: cx + 10 };
    chart.append(shape("circle", { class: "peak", cx, cy, r: 3.5 }), shape("text", { ...side, y: cy - 1 }, "peak"));
  }

  const cursor = shape("line", { class: "cursor", y1: above, y2: height - below, visibility: "hidden" });
  fill(chart, {
    mousemove(event) {
      const pointer = event.clientX - chart.getBoundingClientRect().left;
      const distances = total.map((_, at) => Math.abs(x(timeOf(at)) - pointer));
      const at = distances.indexOf(Math.min(...distances));
      fill(cursor, { x1: x(timeOf(at)), x2: x(timeOf(at)), visibility: "visible" }, []);
      const parts = series.map((row, i) => [swatch(SERIES_COLOURS[i]), `${about}${bytes(row.history[at])} ${label(row)}`]);
      showTip(event, [`${about}${bytes(total[at])} after ${time(timeOf(at))}`, ...parts]);
    },
    mouseleave: () => (cursor.setAttribute("visibility", "hidden"), hideTip()),
  }, [cursor]);
  byId("timeline").replaceChildren(chart);
  byId("legend").replaceChildren(
    ...series.map((row, at) => el("li", {}, swatch(SERIES_COLOURS[at]), label(row))),
    hasRest ? el("li", { class: "faint" }, swatch("var(--line)"), "the rest") : "",
  );
}

function sparkline(points) {
  const [width, height, high] = [84, 18, highest(points) || 1];
  const line = points.map((amount, at) => `${(at / (points.length - 1 || 1)) * width},${height - 1 - (amount / high) * (height - 2)}`);
  const outline = [`-2,${height + 2}`, ...line, `${width + 2},${line.at(-1).split(",")[1]}`, `${width + 2},${height + 2}`];
  return shape("svg", { width, height, "aria-hidden": true }, shape("polygon", { class: "spark", points: outline.join(" ") }));
}

/** `bars` are [from, to, count, bytes]. Their lengths follow the chosen figure. */
function histogram(title, bars, unit) {
  if (!bars?.length) return "";
  const length = (bar) => bar[state.metric % 2 ? 2 : 3];
  const longest = highest(bars.map(length)) || 1;
  const range = ([from, to]) => (to >= 2 ** 63 ? `${unit(from)} or more` : `${unit(from)} to <${unit(to)}`).replaceAll(".0", "");
  const cells = bars.flatMap((bar) => [
    el("span", { class: "faint" }, range(bar)),
    el("i", { style: `width:${(100 * length(bar)) / longest}%` }),
    el("span", {}, about + bytes(bar[3])),
    el("span", { class: "faint" }, about + counted(bar[2], "block")),
  ]);
  return el("section", {}, el("h2", {}, title), el("div", { class: "histogram" }, cells));
}

function drawDistributions() {
  const sizes = state.metric < 2 ? ["Live blocks by size", data.live_sizes] : ["All allocations by size", data.sizes];
  byId("distributions").replaceChildren(histogram(...sizes, bytes), histogram("Live blocks by age", data.ages, time));
}
