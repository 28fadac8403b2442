// Charts: bands over time, a site's small line, and blocks by size and age.
const TIME_STEPS = [1, 10, 50, 100, 200, 500, 1e3, 2e3, 5e3, 1e4, 3e4, 6e4, 12e4, 3e5, 6e5, 18e5, 36e5, 108e5, 432e5, 864e5];

const highest = (points) => points.reduce((high, point) => Math.max(high, point), 0);

/**
 * Fills `card` with bands that lie on each other. Each has a `label`, a `colour`, `values` for the `times`, and
 * perhaps a `meaning` or a `click` for its entry in the legend. `peak` is the index of the time to mark, and `mark` goes before sizes.
 */
function drawBands(card, { title, trend, times, bands, peak = -1, mark = "", caption }) {
  const plot = el("div");
  const entry = ({ label, meaning, colour, click }) =>
    el("li", { title: label }, click ? el("button", { class: "link", click }, swatch(colour), label) : [swatch(colour), label],
      meaning && faint(`: ${meaning}`));
  replace(card, el("h2", {}, title, badge(trend)), plot, el("ul", { class: "legend" }, bands.map(entry)),
    caption && el("p", { class: "hint" }, caption));

  const [width, height, left, right, above, below] = [plot.clientWidth, 190, 62, 16, 16, 20];
  const totals = times.map((_, at) => bands.reduce((sum, band) => sum + band.values[at], 0));
  const [end, ceiling] = [Math.max(highest(times), 1), Math.max(highest(totals), 1)];
  const x = (ms) => left + (ms / end) * (width - left - right);
  const y = (amount) => height - below - (amount / ceiling) * (height - above - below);
  const line = (points) => points.map((amount, at) => `${x(times[at])},${y(amount)}`);
  const chart = shape("svg", { width, height, role: "img", "aria-label": `${title}; at most ${mark}${bytes(ceiling)}` });

  const byteStep = 2 ** Math.max(0, Math.ceil(Math.log2(ceiling / 5)));
  for (let amount = 0; amount <= ceiling; amount += byteStep) {
    chart.append(
      shape("line", { class: "grid", x1: left, x2: width - right, y1: y(amount), y2: y(amount) }),
      shape("text", { x: left - 8, y: y(amount) + 4, "text-anchor": "end" }, bytes(amount).replace(".0", "")),
    );
  }
  const timeStep = TIME_STEPS.find((step) => end / step <= width / 80) ?? end / 4;
  for (let ms = 0; ms <= end; ms += timeStep) {
    chart.append(shape("text", { x: x(ms), y: height - 4, "text-anchor": "middle" }, time(ms)));
  }

  let floor = times.map(() => 0);
  for (const { values, colour } of bands) {
    const roof = floor.map((sum, at) => sum + values[at]);
    chart.append(shape("polygon", { points: [...line(roof), ...line(floor).reverse()].join(" "), style: `fill:${colour}` }));
    floor = roof;
  }
  chart.append(shape("polyline", { class: "total", points: line(totals).join(" ") }));
  if (peak >= 0) {
    const [cx, cy] = [x(times[peak]), y(totals[peak])];
    const side = cx > width / 2 ? { x: cx - 10, "text-anchor": "end" } : { x: cx + 10 };
    chart.append(shape("circle", { class: "peak", cx, cy, r: 3.5 }), shape("text", { ...side, y: cy - 4 }, "peak"));
  }

  const cursor = shape("line", { class: "cursor", y1: above, y2: height - below, visibility: "hidden" });
  plot.append(fill(chart, {
    mousemove(event) {
      const pointer = event.clientX - chart.getBoundingClientRect().left;
      // The peak can be a hair's breadth from another point, so it draws the pointer to itself.
      const distances = times.map((ms, at) => Math.abs(x(ms) - pointer) - (at === peak ? 6 : 0));
      const at = distances.indexOf(Math.min(...distances));
      fill(cursor, { x1: x(times[at]), x2: x(times[at]), visibility: "visible" });
      const parts = bands.filter((band) => band.values[at] > 0).reverse()
        .map(({ label, colour, values }) => [swatch(colour), `${mark}${bytes(values[at])} ${label}`]);
      showTip(event, [`${at === peak ? "Peak: " : ""}${mark}${bytes(totals[at])} after ${time(times[at])}`, ...parts]);
    },
    mouseleave() {
      cursor.setAttribute("visibility", "hidden");
      hideTip();
    },
  }, [cursor]));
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
  const length = (bar) => bar[isCount(state.metric) ? 2 : 3];
  const longest = highest(bars.map(length)) || 1;
  const range = ([from, to]) => (to >= 2 ** 63 ? `${unit(from)} or more` : `${unit(from)} to <${unit(to)}`).replaceAll(".0", "");
  const cells = bars.flatMap((bar) => [
    faint(range(bar)),
    el("i", { style: `width:${(100 * length(bar)) / longest}%` }),
    el("span", {}, about + bytes(bar[3])),
    faint(about + counted(bar[2], data.unit)),
  ]);
  return el("section", {}, el("h2", {}, title), el("div", { class: "histogram" }, cells));
}

const liveHistograms = (sizes, ages) =>
  [histogram(`Live ${data.unit}s by size`, sizes, bytes), histogram(`Live ${data.unit}s by age`, ages, time)];

function drawDistributions() {
  const [sizes, ages] = liveHistograms(data.live_sizes, data.ages);
  const isLive = [LIVE_BYTES, LIVE_BLOCKS, UNREACHABLE].includes(state.metric);
  replace(byId("distributions"), isLive ? sizes : histogram("All allocations by size", data.sizes, bytes), ages);
}
