// The charts and titled tables that come ready-made with the data.
const KIND_COLOURS = {
  in_use: "#ec7b60", held_free: "#f0b648", runtime_heap: "#4db790", mapped: "#6196ec", shared: "#a482dc",
  copy_on_write: "#e083b6", reclaimable: "#b5c95a", files: "#9aa5b5", stacks: "#4fbfd6",
};
/** For the other kinds of a chart, in turn. */
const SPARE_COLOURS = ["#3f7f93", "#b98a5e", "#6b6fc9", "#c4566f", "#7a9a45", "#d9c9a3"];

function titledTable({ title, about, columns, figures_first: figuresFirst, rows, remarks }) {
  const inOrder = (label, figures) => (figuresFirst ? [figures, label] : [label, figures]);
  const line = ({ label, detail, nested, figures, query }) => {
    const link = query && hasMatch(query) && el("button", { class: "link", title: "Show its stacks", click: () => showMatches(query) }, label);
    const words = el("td", { class: nested ? "label nested" : "label" }, link || label, detail && el("div", { class: "faint" }, detail));
    return el("tr", {}, inOrder(words, figures.map((text) => el("td", {}, text))));
  };
  return el("div", { class: figuresFirst ? "titled figures-first" : "titled" },
    el("div", { class: "bar" }, el("h2", {}, title), about && el("span", { class: "hint" }, about)),
    rows.length > 0 && el("table", {}, el("tr", {}, inOrder(el("th"), columns.map((word) => el("th", {}, word)))), rows.map(line)),
    el("ul", {}, listItems(remarks)));
}

function drawPanels() {
  replace(byId("panels"), data.panels.map(({ id, chart, tables }) => el("div", { id, class: "columns" },
    chart && el("section", { id: `${id}-chart`, class: "chart" }),
    tables.length > 0 && el("section", { id: `${id}-tables`, class: "tables" }, tables.map(titledTable)))));
  if (data.panels_lead) byId("trace").before(byId("panels"));
}

function drawKinds(card, { title, times_ms: times, bands, caption }) {
  const others = bands.filter(({ kind }) => !KIND_COLOURS[kind]);
  const colourOf = (band) => KIND_COLOURS[band.kind] ?? SPARE_COLOURS[others.indexOf(band) % SPARE_COLOURS.length];
  // What changes least lies at the bottom, where it does not bend the others.
  const change = ({ values }) => highest(values) - Math.min(...values);
  const coloured = bands.map((band) => ({ ...band, colour: colourOf(band) })).sort((a, b) => change(a) - change(b));
  drawBands(card, { title, times, bands: coloured, caption });
}

function drawPanelCharts() {
  for (const { id, chart } of data.panels) if (chart) drawKinds(byId(`${id}-chart`), chart);
}
