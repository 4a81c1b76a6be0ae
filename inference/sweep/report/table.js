// Sorting the tables of settings.

// Without a column of that name, the rows go back to the order in which they were written.
function sortTable(table, name, order) {
  const body = table.tBodies[0];
  const rows = [...(table.writtenRows ??= [...body.rows])];
  const headings = [...table.tHead.rows[0].cells];
  const column = headings.findIndex((heading) => heading.dataset.name === name);
  for (const heading of headings) heading.removeAttribute("aria-sort");
  if (column >= 0) {
    const sign = order === "descending" ? -1 : 1;
    headings[column].setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    rows.sort((...pair) => {
      const [a, b] = pair.map((row) => row.cells[column].dataset.value);
      if (!a || !b) return !a - !b; // what was not measured goes last
      return sign * (column ? a - b : a.localeCompare(b, "en", { numeric: true }));
    });
  }
  body.append(...rows);
}

function sortTables(name, order) {
  for (const table of document.querySelectorAll(".summary")) sortTable(table, name, order);
}

for (const heading of document.querySelectorAll(".summary thead th")) {
  heading.onclick = () => {
    const flipped = { ascending: "descending", descending: "ascending" }[heading.getAttribute("aria-sort")];
    const [sort, order] = [heading.dataset.name, flipped ?? heading.dataset.first];
    sortTables(sort, order);
    address.write({ at: heading.closest("table").dataset.at, sort, order });
  };
}
