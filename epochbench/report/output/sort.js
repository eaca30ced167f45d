// A click on a column's title sorts by it. Figures are read with their units.
const units = { us: 1e-6, ms: 1e-3, s: 1, m: 60, h: 3600, MiB: 1, GiB: 1024, "MB/s": 1, "GB/s": 1e3 };

function figure(text) {
  const match = text.replaceAll(",", "").match(/^[$€£¥]?([-+]?[\d.]+(?:e[-+]\d+)?) ?([a-zA-Z/]*)(\d*)/);
  if (!match) return NaN;
  const unit = units[match[2]] ?? 1;
  return match[1] * unit + (match[3] * unit) / 60; // as in 1h05m and 2m30s
}

for (const button of document.querySelectorAll("th button")) {
  button.onclick = () => {
    const title = button.parentNode, body = title.closest("table").tBodies[0];
    const sign = title.ariaSort === "ascending" ? -1 : 1;
    for (const other of title.parentNode.cells) other.ariaSort = null;
    title.ariaSort = sign > 0 ? "ascending" : "descending";
    const text = (row) => row.cells[title.cellIndex].textContent;
    const asText = (a, b) => sign * a.localeCompare(b, "en", { numeric: true });
    const asFigure = (a, b) => isNaN(figure(a)) - isNaN(figure(b)) || sign * (figure(a) - figure(b)) || 0;
    const order = getComputedStyle(title).textAlign === "left" ? asText : asFigure;
    body.append(...[...body.rows].sort((a, b) => order(text(a), text(b))));
  };
}
