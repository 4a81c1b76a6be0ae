// Shows one prompt and seed at a time, so that a large sweep loads only a few videos.
// Videos are drawn on canvases: the reference is decoded once, and stands beside every setting.
"use strict";

const LARGE_WIDTH = 256;

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function describe(pair) {
  const name = pair.clip === null ? pair.prompt.slice(0, 90) : `clip ${pair.clip}`;
  return `${name} · seed ${pair.seed}${pair.psnr === null ? "" : ` · mean ${pair.psnr.toFixed(1)} dB`}`;
}

function caption({ setting, role }, number, ...notes) {
  const badge = element("span", { className: `badge ${role.replace(" ", "-")}` }, String(number));
  return element("figcaption", {}, badge, element("div", {}, element("code", {}, setting), ...notes));
}

function notes(result, isReference) {
  const facts = [];
  if (result.psnr !== null && !isReference) facts.push(`${result.psnr.toFixed(1)} dB`);
  if (result.recall !== null) facts.push(result.recall ? "recalled" : "not recalled");
  const problem = result.error || (result.starved_chunks ? `${result.starved_chunks} starved chunks` : "");
  return [element("small", {}, facts.join(" · ")), element("small", { className: "problem" }, problem)];
}

function paint(canvas, video, subtracted) {
  if (!video || video.readyState < video.HAVE_CURRENT_DATA) return;
  if (canvas.width !== video.videoWidth || canvas.height !== video.videoHeight) {
    Object.assign(canvas, { width: video.videoWidth, height: video.videoHeight });
  }
  const context = canvas.getContext("2d");
  context.globalCompositeOperation = "copy";
  context.drawImage(video, 0, 0);
  if (subtracted) {
    context.globalCompositeOperation = "difference";
    context.drawImage(subtracted, 0, 0);
  }
}

class Viewer {
  constructor(root) {
    this.root = root;
    Object.assign(this, JSON.parse(this.find("script").textContent));
    this.choice = this.find("select");
    this.position = this.find("[type=range]");
    this.difference = this.find(".difference");
    this.cards = [];
    this.choice.append(...this.cases.map((pair) => element("option", {}, describe(pair))));
    this.choice.onchange = () => this.show(this.choice.selectedIndex);
    this.find(".previous").onclick = () => this.show(this.choice.selectedIndex - 1);
    this.find(".next").onclick = () => this.show(this.choice.selectedIndex + 1);
    this.find(".play").onclick = () => this.setPlaying(!this.playing);
    this.position.oninput = () => this.setPlaying(false);
    // Playing videos drift apart by a frame, and their difference would show that drift.
    this.difference.onchange = () => this.setPlaying(!this.difference.checked);
    for (const link of root.parentElement.querySelectorAll(".worst")) {
      link.onclick = () => this.showWorst(link.textContent, Number(link.dataset.number));
    }
    this.playing = true;
    this.show(0);
    this.draw();
  }

  find(selector) {
    return this.root.querySelector(selector);
  }

  get videos() {
    return this.cards.map((card) => card.video).filter((video) => video && !video.error);
  }

  showWorst(prompt, number) {
    const psnrs = this.cases.map((pair) => {
      const result = pair.prompt === prompt ? pair.videos.find((video) => video.number === number) : null;
      return result?.psnr ?? Infinity;
    });
    this.show(psnrs.indexOf(Math.min(...psnrs)));
  }

  show(index) {
    this.choice.selectedIndex = (index + this.cases.length) % this.cases.length;
    const pair = this.cases[this.choice.selectedIndex];
    for (const video of this.videos) {
      video.removeAttribute("src"); // frees its decoder
      video.load();
    }
    this.cards = pair.videos.map((result) => this.card(result));
    this.reference = this.cards.find((card) => card.isReference)?.video;
    const shown = this.cards.filter((card) => !card.isReference || this.cards.length === 1);
    this.find(".prompt").textContent = pair.prompt;
    this.find(".videos").replaceChildren(...shown.map((card) => card.figure));
    this.find(".kept")?.replaceChildren(
      ...pair.videos.filter((result) => result.kept_tokens).map((result) => this.keptFigure(result)),
    );
    this.setPlaying(this.playing);
  }

  card(result) {
    const setting = this.settings[result.number];
    const isReference = setting.role === "reference";
    const [left, own] = [element("canvas"), element("canvas", { className: "own" })];
    const sides = element("div", { className: "sides" }, element("small", {}, "reference"), element("small", {}, "setting"));
    const label = caption(setting, result.number, ...notes(result, isReference));
    const video = result.video && element("video", { src: result.video, muted: true, playsInline: true, preload: "auto" });
    if (video) {
      sides.append(left, own);
      video.onloadeddata = () => {
        this.find(".videos").classList.toggle("large", video.videoWidth > LARGE_WIDTH);
        if (!this.playing) this.setPlaying(false);
      };
      video.onerror = () => (label.querySelector(".problem").textContent = `Cannot play ${result.video}.`);
    }
    const figure = element("figure", { className: "card" }, video ? sides : "", label);
    return { video, left, own, figure, isReference };
  }

  keptFigure(result) {
    const picture = element("img", { src: result.kept_tokens, alt: "The video, with dropped tokens faded" });
    return element("figure", {}, caption(this.settings[result.number], result.number, ...notes(result)), picture);
  }

  setPlaying(playing) {
    this.playing = playing;
    if (playing) this.difference.checked = false;
    this.root.classList.toggle("showing-difference", this.difference.checked);
    this.find(".play").textContent = playing ? "Pause" : "Play";
    for (const video of this.videos) {
      video.pause();
      if (video.duration) video.currentTime = this.position.valueAsNumber * video.duration;
    }
  }

  // All videos start together, once all are ready, and again once all have ended.
  keepInStep() {
    const videos = this.videos;
    if (videos.every((video) => video.paused && video.readyState >= video.HAVE_CURRENT_DATA)) {
      for (const video of videos) video.play().catch(() => {}); // rejected when a pause or another pair comes first
    }
    if (videos[0]?.duration) this.position.value = videos[0].currentTime / videos[0].duration;
  }

  draw() {
    const { top, bottom } = this.root.getBoundingClientRect();
    if (top < innerHeight && bottom > 0) {
      if (this.playing) this.keepInStep();
      for (const { left, own, video } of this.cards) {
        paint(left, this.reference);
        paint(own, video, this.difference.checked && this.reference);
      }
    }
    requestAnimationFrame(() => this.draw());
  }
}

const viewers = [...document.querySelectorAll(".viewer")].map((root) => new Viewer(root));
