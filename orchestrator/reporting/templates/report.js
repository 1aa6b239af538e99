// A large sweep has dozens of charts: draw the visible ones at once, and the rest in the background.
const pendingCharts = new Set();
const observer = new IntersectionObserver(entries => entries.forEach(entry => entry.isIntersecting && drawChart(entry.target)));

function drawChart(chart) {
  if (!pendingCharts.delete(chart)) return;
  const style = getComputedStyle(document.documentElement);
  const {data, layout} = JSON.parse(chart.dataset.figure, (key, value) =>
    /^var\(--\w+\)$/.test(value) && typeof value === "string" ? style.getPropertyValue(value.slice(4, -1)).trim() : value);
  Plotly.newPlot(chart, data, layout, {displayModeBar: false, responsive: true});
}

function drawNextChart() {
  // A chart in a closed <details> has no size, so the observer draws it when that opens.
  const chart = [...pendingCharts].find(candidate => !candidate.closest("details:not([open])"));
  if (chart) setTimeout(() => { drawChart(chart); drawNextChart(); }, 50);
}

function drawAllCharts() {
  observer.disconnect();
  document.querySelectorAll("[data-figure]").forEach(chart => { pendingCharts.add(chart); observer.observe(chart); });
  drawNextChart();
}
drawAllCharts();
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAllCharts);

const collator = new Intl.Collator(undefined, {numeric: true});

function sortTable(heading) {
  const [headerRow, ...rows] = heading.closest("table").rows;
  const direction = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  const isNumeric = heading.classList.contains("numeric");
  const getText = row => row.cells[heading.cellIndex]?.textContent.trim() ?? "";
  const getNumber = text => text === "same" ? 0 : parseFloat(text.split("→").pop());
  const isEmpty = text => isNumeric ? Number.isNaN(getNumber(text)) : !text;
  rows.sort((first, second) => {
    const [a, b] = [getText(first), getText(second)];
    if (isEmpty(a) || isEmpty(b)) return isEmpty(a) - isEmpty(b);  // last in both directions
    return direction * (isNumeric ? getNumber(a) - getNumber(b) : collator.compare(a, b));
  });
  headerRow.parentNode.append(...rows);
  for (const cell of headerRow.cells) cell.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
}

document.querySelectorAll(".scroll th").forEach(heading => {
  const button = document.createElement("button");
  button.append(...heading.childNodes);
  heading.append(button);
  heading.addEventListener("click", () => sortTable(heading));
});

// MLflow's viewer is a sandbox in which links within the page do nothing.
document.querySelectorAll("a").forEach(link => link.addEventListener("click", () => {
  document.querySelector(link.getAttribute("href")).scrollIntoView();
}));
