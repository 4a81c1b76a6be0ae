// Starts the page, and keeps it in step with its address.

const player = new Player(JSON.parse(byId("data").textContent));

function reveal(id) {
  byId(id)?.scrollIntoView();
  byId(id)?.focus({ preventScroll: true });
}

// Back and Forward lead to a step that was visited, and the browser then restores the scroll position itself.
function followAddress() {
  const wanted = address.read();
  sortTables(wanted.sort, wanted.order);
  player.restore(wanted);
  if (!history.state?.visited) reveal(wanted.at ?? (wanted.setting && "player"));
  history.replaceState({ visited: true }, "");
}

for (const link of document.querySelectorAll("a.watch, a.jump")) {
  link.onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    const wanted = address.read(link.hash);
    if (wanted.setting) {
      address.push({ case: null, beside: null, frame: null, difference: null, ...wanted });
      player.restore(address.read());
    } else {
      address.push(wanted);
    }
    reveal(wanted.at);
  };
}

for (const button of document.querySelectorAll(".summary .copy")) {
  button.onclick = () => copy(player.command(button.closest("tr").dataset.id, button.dataset.case), button);
}

addEventListener("popstate", followAddress); // also when an address is pasted into this tab
followAddress();
