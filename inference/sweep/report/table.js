// Sorting the tables of settings, and copying a row's command.

function sortBy(name, order) {
  for (const table of document.querySelectorAll(".summary")) {
    const headings = [...table.tHead.rows[0].cells];
    const column = headings.findIndex((heading) => heading.dataset.name === name);
    if (column < 0) continue;
    for (const heading of headings) heading.removeAttribute("aria-sort");
    headings[column].setAttribute("aria-sort", order);
    const sign = order === "ascending" ? 1 : -1;
    const rows = [...table.tBodies[0].rows].sort((...pair) => {
      const [a, b] = pair.map((row) => row.cells[column].dataset.value);
      if (!a || !b) return !a - !b; // what was not measured goes last
      return sign * (column ? a - b : a.localeCompare(b, "en", { numeric: true }));
    });
    table.tBodies[0].append(...rows);
  }
}

for (const heading of document.querySelectorAll(".summary thead th")) {
  heading.onclick = () => {
    const flipped = { ascending: "descending", descending: "ascending" }[heading.getAttribute("aria-sort")];
    const [sort, order] = [heading.dataset.name, flipped ?? heading.dataset.first];
    sortBy(sort, order);
    address.write({ sort, order });
  };
}
for (const button of document.querySelectorAll(".summary .copy")) {
  button.onclick = () => copy(player.command(button.closest("tr").dataset.id), button);
}
sortBy(address.read().sort, address.read().order === "descending" ? "descending" : "ascending");
