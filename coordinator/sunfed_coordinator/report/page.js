// Draws the sheets that page_data.py makes. Text enters the page through textContent alone, so it stays text.
"use strict";

const FLEET_EVERY_MS = 3000, NODES_EVERY_MS = 15000, PATIENCE_MS = 20000;
const MAX_ROWS = 25, OPEN_ROWS = 12, FIRST_PANELS = 8;
const PLOT_OPTIONS = { responsive: true, displayModeBar: false };

const find = (selector) => document.querySelector(selector);
const reported = window.reported; // the fleet's sheet in a report; the live page has none
const shown = new Map(); // element -> the JSON that it shows, so that only changes are drawn
const boxes = new Map(); // a section's key -> its element
const opened = new Set(); // the nodes that have a panel
let fleet;
let drawing = new Promise((resolve) => addEventListener("load", resolve)); // the text does not wait for Plotly

function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function changed(element, value) {
  const json = JSON.stringify(value), before = shown.get(element);
  shown.set(element, json);
  return json !== before;
}

function fill(element, value, build) {
  if (changed(element, value)) element.replaceChildren(...build(value));
}

function table({ headings, rows }) {
  const head = make("tr", {}, ...headings.map((heading) => make("th", {}, heading)));
  const body = rows.map((row) => make("tr", {}, ...row.map((text, column) => {
    const cell = make("td", { textContent: text });
    cell.dataset.heading = headings[column];
    return cell;
  })));
  return make("table", {}, make("thead", {}, head), make("tbody", {}, ...body));
}

function boxFor(parent, heading) {
  const key = `${parent.id}/${heading}`;
  if (!boxes.has(key)) {
    const plot = make("div", { className: "plot" }), filename = heading.replace(/\W+/g, "-").toLowerCase();
    const save = make("button", { onclick: () => Plotly.downloadImage(plot, { format: "svg", filename }) }, "Save SVG");
    const header = make("header", {}, make("h2", {}, heading), save);
    boxes.set(key, make("section", {}, header, make("p", { className: "note" }), plot, make("details")));
    parent.append(boxes.get(key));
  }
  return boxes.get(key);
}

function showSection(parent, { heading, figure, caption, rows, note, wide }) {
  const box = boxFor(parent, heading), [header, words, plot, details] = box.children;
  box.classList.toggle("wide", wide);
  words.textContent = note;
  header.lastChild.hidden = plot.hidden = !figure;
  details.hidden = !rows;
  if (rows && !shown.has(details)) details.open = rows.rows.length <= OPEN_ROWS;
  if (rows) fill(details, rows, () => [make("summary", {}, caption), table(rows)]);
  if (!figure || !changed(plot, figure)) return;
  plot.style.height = `${figure.layout.height ?? 450}px`;
  const layout = { ...figure.layout, uirevision: "kept", font: { family: "system-ui, sans-serif" } };
  if (matchMedia("(pointer: coarse)").matches) layout.dragmode = false; // a finger must still scroll the page
  // One plot at a time, so that the page shows and scrolls while the rest are drawn.
  drawing = drawing
    .then(() => new Promise((resolve) => setTimeout(resolve)))
    .then(() => (plot.data ? Plotly.react : Plotly.newPlot)(plot, figure.data, layout, PLOT_OPTIONS))
    .catch(reportError);
}

async function get(url) {
  const response = await fetch(url, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

async function sheetOf(name) {
  if (!reported) return get(`node.json?name=${encodeURIComponent(name)}`);
  const index = reported.nodes.rows.findIndex((row) => row[0] === name);
  return JSON.parse(document.querySelectorAll("script.node")[index].textContent);
}

async function showNode(name) {
  opened.add(name);
  boxFor(find("#panels"), name);
  showSection(find("#panels"), await sheetOf(name));
}

async function goToNode(name) {
  await showNode(name).catch(showSilence);
  boxFor(find("#panels"), name).scrollIntoView();
}

function showNodes() {
  const { headings, rows, marks } = fleet.nodes, wanted = find("#finder input").value.toLowerCase();
  const found = [...rows.keys()].filter((index) => rows[index].join(" ").toLowerCase().includes(wanted));
  const listed = found.slice(0, MAX_ROWS);
  find("#finder").hidden = rows.length <= MAX_ROWS;
  find("#finder span").textContent = `${listed.length} of ${found.length} nodes; those in trouble come first`;
  fill(find("#nodes"), listed.map((index) => [rows[index], marks[index]]), (lines) => {
    const element = table({ headings, rows: lines.map(([row]) => row) });
    lines.forEach(([[name], [mark, share]], index) => {
      const line = element.tBodies[0].rows[index];
      line.className = mark;
      line.cells[0].replaceChildren(make("button", { onclick: () => goToNode(name) }, name));
      if (share !== null) line.cells[2].prepend(make("meter", { value: share, low: 0.25, optimum: 1 }));
    });
    return [element];
  });
}

const items = (texts) => texts.map((text) => make("li", {}, text));

function showSilence(error) {
  fill(find("#problems"), [`The coordinator does not answer, so this page is out of date. ${error.message}`], items);
}

function showFleet(sheet) {
  fleet = sheet;
  fill(find("#problems"), sheet.problems ?? [], items);
  fill(find("#notes"), sheet.notes, items);
  fill(find("#headlines"), sheet.headlines, (pairs) =>
    pairs.map(([name, value]) => make("div", {}, make("dt", {}, name), make("dd", {}, value))));
  fill(find("footer"), sheet.tables ?? [], (names) => names.map((name) => make("a", { href: name }, name)));
  for (const section of sheet.sections) showSection(find("#sections"), section);
  if (!sheet.nodes) return;
  showNodes();
  for (const [name] of sheet.nodes.rows) {
    if (opened.size < FIRST_PANELS && !opened.has(name)) showNode(name).catch(showSilence);
  }
}

async function repeat(everyMs, step) {
  for (let first = true; ; first = false) {
    if (first || !document.hidden) await step().catch(showSilence);
    await new Promise((resolve) => setTimeout(resolve, everyMs));
  }
}

find("#finder input").oninput = showNodes;
if (reported) {
  showFleet(reported);
} else {
  repeat(FLEET_EVERY_MS, async () => showFleet(await get("fleet.json")));
  repeat(NODES_EVERY_MS, async () => { for (const name of [...opened]) await showNode(name); });
}
