// The page's state lives in the address, after its #: where the reader is (`at`), the sort, and what the player shows.

const address = {
  // A plain anchor, such as #terms, gives only the place.
  read(hash = location.hash) {
    const text = hash.slice(1);
    if (text && !text.includes("=")) return { at: text };
    return Object.fromEntries(new URLSearchParams(text));
  },

  // Returns the address with these changes. A change to null removes the key.
  changed(changes) {
    const kept = Object.entries({ ...this.read(), ...changes }).filter(([, value]) => value !== null);
    return `#${new URLSearchParams(kept)}`;
  },

  write(changes) {
    const hash = this.changed(changes);
    if (hash !== location.hash) history.replaceState(history.state, "", hash);
  },

  // Adds a step to the browser's history, so that Back returns to the present one.
  push(changes) {
    const hash = this.changed(changes);
    if (hash !== location.hash) history.pushState({ visited: true }, "", hash);
  },
};
