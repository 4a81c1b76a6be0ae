// The reference, a setting and one other, on one prompt and seed. All are drawn at the same frame, once all have it.

const IDENTICAL_DB = 100;
const SMALL_WIDTH = 256;
const byId = (id) => document.getElementById(id);

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

// The selection lives in the address, after its #.
const address = {
  read: (hash = location.hash) => Object.fromEntries(new URLSearchParams(hash.slice(1))),
  write(changes) {
    const kept = Object.entries({ ...this.read(), ...changes }).filter(([, value]) => value);
    history.replaceState(null, "", `#${new URLSearchParams(kept)}`);
  },
};

// Says so on the button. The clipboard's API is withheld from pages served over plain HTTP from another machine.
async function copy(text, button) {
  const label = (button.dataset.label ??= button.textContent);
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(text);
  } else {
    const field = document.body.appendChild(element("textarea", { value: text, className: "unseen" }));
    field.select();
    document.execCommand("copy");
    field.remove();
    button.focus();
  }
  button.textContent = byId("status").textContent = "Copied";
  setTimeout(() => (button.textContent = label), 1500);
}

class Player {
  constructor({ settings, cases }) {
    Object.assign(this, { settings: new Map(settings), cases: new Map(cases), panes: [], frame: 0, playing: false, due: 0 });
    for (const name of ["setting", "beside", "case"]) {
      byId(name).onchange = () => this.choose({ ...this.chosen, ...(name === "setting" && { beside: null }), [name]: byId(name).value });
    }
    byId("play").onclick = () => this.setPlaying(!this.playing);
    byId("back").onclick = () => this.go(this.frame - 1);
    byId("forward").onclick = () => this.go(this.frame + 1);
    byId("worst").onclick = () => this.go(this.worstFrame());
    byId("position").oninput = (event) => this.go(event.target.valueAsNumber);
    byId("difference").onchange = () => this.refresh();
    byId("copy").onclick = () => copy(byId("command").textContent, byId("copy"));
    byId("chart").onclick = (event) => this.go(this.frameAt(event.clientX));
    byId("player").onkeydown = (event) => this.press(event);
    new ResizeObserver(() => this.drawChart()).observe(byId("chart").parentElement);
    new IntersectionObserver(([seen]) => seen.isIntersecting || this.setPlaying(false)).observe(byId("player"));
  }

  get setting() {
    return this.settings.get(this.chosen.setting);
  }

  // Frames of the clip that was continued, which the video starts with. They have no score.
  get given() {
    return this.length - this.setting.frames;
  }

  get length() {
    return Math.max(this.setting.frames, ...this.panes.map((pane) => pane.clip?.frames ?? 0));
  }

  command(setting) {
    const own = this.cases.get(this.chosen.case).videos[setting] ? this.chosen.case : this.casesOf(setting)[0][0];
    return `${this.cases.get(own).command} ${this.settings.get(setting).arguments}`.trim();
  }

  casesOf(setting) {
    const merit = ([, pair]) => pair.videos[setting].merit ?? Number.MAX_VALUE;
    return [...this.cases].filter(([, pair]) => pair.videos[setting]).sort((a, b) => merit(a) - merit(b));
  }

  // `wanted` comes from the address, so any of it may be missing or stale.
  restore(wanted) {
    byId("difference").checked = Boolean(wanted.difference);
    this.frame = Math.max(0, Number.parseInt(wanted.frame) - 1) || 0;
    this.playing = false;
    this.choose(wanted);
  }

  choose(wanted) {
    const all = [...this.settings];
    const first = address.read(document.querySelector("a.watch").hash).setting; // the best of the conclusion
    const setting = this.settings.has(wanted.setting) ? wanted.setting : first;
    const { reference, baseline } = this.settings.get(setting);
    const others = all.filter(([id, each]) => each.reference === reference && id !== setting && id !== reference);
    const beside = wanted.beside === "none" || others.some(([id]) => id === wanted.beside) ? wanted.beside : null;
    const cases = this.casesOf(setting);
    this.chosen = {
      setting,
      beside: beside ?? (others.some(([id]) => id === baseline) ? baseline : "none"),
      case: cases.some(([id]) => id === wanted.case) ? wanted.case : cases[0][0],
    };
    const several = new Set(all.map(([, each]) => each.reference)).size > 1;
    const against = (each) => (several && each.role !== "reference" ? `, against ${this.settings.get(each.reference)?.label}` : "");
    this.fill("setting", all.map(([id, each]) => [id, each.label + against(each)]));
    this.fill("beside", [["none", "nothing"], ...others.map(([id, each]) => [id, each.label + (id === baseline ? " (its baseline)" : "")])]);
    this.fill("case", cases.map(([id, pair]) => [id, this.describe(pair)]));
    this.open([...new Set([reference, setting, this.chosen.beside])].filter((id) => this.settings.has(id)));
  }

  fill(name, options) {
    byId(name).replaceChildren(...options.map(([value, text]) => element("option", { value }, text)));
    byId(name).value = this.chosen[name];
  }

  describe({ prompt, clip, seed, source, videos }) {
    const name = clip === null ? prompt.slice(0, 80) : `clip ${clip}`;
    const { scores, problem } = videos[this.chosen.setting];
    return [name, source?.split(/[\\/]/).pop(), `seed ${seed}`, scores || (problem && "failed")].filter(Boolean).join(" · ");
  }

  open(ids) {
    const pair = this.cases.get(this.chosen.case);
    for (const pane of this.panes) pane.clip?.close();
    this.panes = ids.map((id) => this.pane(id, pair.videos[id]));
    byId("prompt").textContent = pair.prompt + (pair.source ? ` (continues ${pair.source})` : "");
    byId("panes").replaceChildren(...this.panes.map((pane) => pane.figure));
    byId("command").textContent = this.command(this.chosen.setting);
    byId("worst").disabled = !this.curve().length || this.setting.role === "reference";
    const kept = this.panes.filter((pane) => pane.result?.kept);
    byId("kept-tokens").hidden = !kept.length;
    byId("kept").replaceChildren(
      ...kept.map(({ id, path }) =>
        element("figure", {}, element("code", {}, this.settings.get(id).label), element("img", { src: `${path}.png`, alt: "The video, with dropped tokens faded" })),
      ),
    );
    this.refresh();
  }

  pane(id, result) {
    const { label, role, fps } = this.settings.get(id);
    const path = `videos/${id}/${this.chosen.case}`;
    const [canvas, message] = [element("canvas"), element("p", { className: "message" })];
    const caption = element(
      "figcaption",
      {},
      element("code", {}, label),
      element("small", {}, [role === "method" ? "" : role, result?.scores].filter(Boolean).join(" · ")),
      element("small", { className: "problem" }, result?.problem ?? ""),
    );
    const kind = role === "reference" ? "reference" : id === this.chosen.setting ? "own" : "other";
    const figure = element("figure", { className: `card ${kind}` }, element("div", { className: "screen" }, canvas, message), caption);
    const curve = result?.psnr ? result.psnr.split(" ").map(Number) : [];
    return { id, kind, path, result, curve, canvas, message, figure, clip: result && new Clip(`${path}.mp4`, fps) };
  }

  curve() {
    return this.panes.find((pane) => pane.id === this.chosen.setting).curve;
  }

  worstFrame() {
    const curve = this.curve();
    return this.given + curve.reduce((worst, value, index) => (value < curve[worst] ? index : worst), 0);
  }

  press(event) {
    const { tagName, type } = event.target;
    if (event.altKey || event.ctrlKey || event.metaKey || tagName === "SELECT") return;
    if (event.key === " " && (tagName === "BUTTON" || type === "checkbox")) return;
    const id = { " ": "play", arrowleft: "back", arrowright: "forward", w: "worst", d: "difference" }[event.key.toLowerCase()];
    if (id) {
      event.preventDefault();
      byId(id).click();
    }
  }

  go(frame) {
    this.playing = false;
    this.frame = Math.max(0, Math.min(frame, this.length - 1));
    this.refresh();
  }

  setPlaying(playing) {
    if (playing === this.playing) return;
    this.playing = playing;
    this.due = performance.now();
    this.refresh();
  }

  // One loop at a time draws until what is on screen is what is wanted. A slow machine plays slowly, and skips no frame.
  async refresh() {
    byId("play").textContent = this.playing ? "Pause" : "Play";
    this.stale = true;
    if (this.busy) return;
    this.busy = true;
    byId("panes").ariaBusy = "true";
    while (this.stale || this.playing) {
      this.stale = false;
      const panes = this.panes;
      await Promise.all(panes.map((pane) => pane.clip?.ready));
      if (panes !== this.panes) continue;
      if (this.playing) this.frame = (this.frame + 1) % this.length;
      const frame = (this.frame = Math.min(this.frame, this.length - 1));
      const width = this.playing && panes[0].canvas.clientWidth * devicePixelRatio;
      await Promise.all(panes.map((pane) => pane.clip?.show(frame, width)));
      if (panes === this.panes) this.draw(frame);
      this.due = Math.max(this.due + 1000 / this.setting.fps, performance.now());
      while (this.playing && (await new Promise(requestAnimationFrame)) < this.due);
    }
    this.busy = false;
    byId("panes").ariaBusy = "false";
    if (this.keepsAddress) {
      address.write({ ...this.chosen, frame: this.frame + 1, difference: byId("difference").checked && 1 });
    }
  }

  draw(frame) {
    const index = frame - this.given;
    for (const pane of this.panes) this.paint(pane, index);
    let end = 0;
    const chunks = this.panes.find((pane) => pane.result?.chunks.length)?.result.chunks ?? [];
    const chunk = chunks.findIndex((frames) => index < (end += frames));
    const made = `frame ${index + 1} of ${this.setting.frames}${chunk < 0 ? "" : ` · chunk ${chunk + 1} of ${chunks.length}`}`;
    byId("where").textContent = index < 0 ? `given frame ${frame + 1} of ${this.given}` : made;
    Object.assign(byId("position"), { max: this.length - 1, value: frame, ariaValueText: byId("where").textContent });
    byId("difference-note").hidden = !byId("difference").checked;
    this.drawChart();
  }

  paint({ kind, clip, result, curve, canvas, message, figure }, index) {
    const reference = this.panes.find((pane) => pane.kind === "reference")?.clip;
    const subtracts = byId("difference").checked && kind !== "reference";
    let problem = "";
    if (!result) problem = "This setting was not run on this prompt and seed.";
    else if (!clip.usable) problem = result.chunks.length ? `Cannot play ${clip.path}. Repeat the sweep to make it again.` : "No video was made.";
    else if (subtracts && !reference?.usable) problem = "There is no difference to show without the reference's video.";
    else if (subtracts && (index < 0 || curve[index] === IDENTICAL_DB)) problem = "Identical to the reference before encoding.";
    message.textContent = problem;
    figure.classList.toggle("blank", Boolean(problem));
    figure.classList.toggle("subtracted", subtracts);
    if (!clip?.usable) return;
    const { width, height } = clip.picture;
    if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
    byId("panes").className = clip.video.videoWidth <= SMALL_WIDTH ? "small" : width > 1.4 * height ? "wide" : "";
    const context = canvas.getContext("2d");
    context.globalCompositeOperation = "copy";
    context.drawImage(clip.picture, 0, 0);
    context.globalCompositeOperation = "difference";
    if (subtracts && !problem) context.drawImage(reference.picture, 0, 0, width, height);
  }

  frameAt(clientX) {
    const { left, width } = byId("chart").getBoundingClientRect();
    return this.given + Math.max(0, Math.floor(((clientX - left - 36) / (width - 36)) * this.setting.frames));
  }

  // This prompt's PSNR over time. Identical frames lie along the top, so that they do not flatten the rest.
  drawChart() {
    const chart = byId("chart");
    const panes = this.panes.filter((pane) => pane.kind !== "reference" && pane.curve.length);
    chart.parentElement.hidden = !panes.length;
    if (!panes.length) return;
    const [width, height, left, index] = [chart.clientWidth, chart.clientHeight, 36, this.frame - this.given];
    const values = panes.flatMap((pane) => pane.curve).filter((value) => value < IDENTICAL_DB);
    const low = Math.floor(values.reduce((a, b) => Math.min(a, b), IDENTICAL_DB) - 0.5);
    const high = Math.ceil(values.reduce((a, b) => Math.max(a, b), low) + 0.5);
    const x = (frame) => left + (frame / this.setting.frames) * (width - left);
    const y = (value) => 8 + ((high - Math.min(value, high)) / (high - low)) * (height - 30);
    const parts = [low, (low + high) / 2, high].flatMap((value) => [
      shape("line", { x1: left, x2: width, y1: y(value), y2: y(value), class: "grid" }),
      shape("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, String(value)),
    ]);
    let [start, free] = [0, 0];
    for (const [chunk, frames] of panes[0].result.chunks.entries()) {
      if (x(start) >= free && x(start) < width - 50) {
        parts.push(shape("line", { x1: x(start), x2: x(start), y1: 8, y2: height - 6, class: "grid" }));
        parts.push(shape("text", { x: x(start) + 4, y: height - 6 }, `chunk ${chunk + 1}`));
        free = x(start) + 66;
      }
      start += frames;
    }
    for (const { curve, kind } of panes) {
      parts.push(shape("polyline", { class: kind, points: curve.map((value, frame) => `${x(frame + 0.5)},${y(value)}`).join(" ") }));
    }
    if (index >= 0) parts.push(shape("line", { x1: x(index + 0.5), x2: x(index + 0.5), y1: 0, y2: height - 22, class: "cursor" }));
    chart.replaceChildren(...parts);
    byId("chart-title").replaceChildren(
      `This prompt's PSNR by ${panes.every((pane) => pane.result.perFrame) ? "frame" : "chunk"}; lower is more error.`,
      ...panes.map(({ id, kind, curve }) => {
        const now = index < 0 ? "" : `: ${curve[index] === IDENTICAL_DB ? "identical" : `${curve[index].toFixed(1)} dB`}`;
        return element("span", { className: `key ${kind}` }, this.settings.get(id).label + now);
      }),
    );
  }
}

const player = new Player(JSON.parse(byId("data").textContent));

function reveal(target) {
  target.scrollIntoView();
  target.focus({ preventScroll: true });
}

// A page that nobody has touched keeps its plain address, and so opens at its conclusion again.
for (const type of ["click", "input", "keydown"]) {
  byId("player").addEventListener(type, () => (player.keepsAddress = true), { capture: true });
}
for (const link of document.querySelectorAll("a.watch, a.jump")) {
  link.onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    if (link.matches(".jump")) return reveal(document.querySelector(link.hash));
    player.keepsAddress = true;
    player.restore(address.read(link.hash));
    reveal(byId("player"));
  };
}

function followAddress() {
  const wanted = address.read();
  player.restore(wanted);
  if (wanted.setting) reveal(byId("player"));
}
addEventListener("hashchange", followAddress);
followAddress();
