// The page's controls, and its side of the socket. Users' text reaches the page only as textContent.
import { Footage } from "./footage.js";
import { Player } from "./player.js";
import { Timeline, clock } from "./timeline.js";

const $ = (id) => document.getElementById(id);
const DIRECTION = /\b(left|right|up|down)\b/;
const PING_EVERY = 3000, SILENT_FOR = 15000;

let model = null; // what the server says of itself
let socket = null; // null unless a session is open
let isLive = false; // whether that session's video has begun
let video = null; // the latest session's footage, player, image and config; it outlives the socket
let returningTo = null; // the entry whose place the next prompt takes
let promptsSent = 0;
const timeline = new Timeline($("timeline"), $("entry"), goBack);

function address(path) {
  const url = new URL(path, location.href);
  const token = new URLSearchParams(location.search).get("token");
  if (token) url.searchParams.set("token", token);
  return url;
}

function say(state, text) {
  $("status").dataset.state = state;
  if ($("status").textContent !== text) $("status").textContent = text;
}

function complain(text) {
  $("problem").textContent = text;
}

function amount(bytes) {
  const [unit, size] = [["GB", 1e9], ["MB", 1e6]].find(([, size]) => bytes >= size) ?? ["kB", 1e3];
  return `${Number((bytes / size).toPrecision(3))} ${unit}`;
}

function send(message) {
  if (socket?.readyState === WebSocket.OPEN) socket.send(JSON.stringify(message));
}

function draw() {
  const showing = timeline.draw(video?.player.time ?? null, isLive);
  if (showing?.delay === null && !video.player.isHeld) {
    showing.delay = (performance.now() - showing.sentAt) / 1000;
    showing.row.dataset.delay = showing.delay;
    $("delay").textContent = `${showing.delay.toFixed(1)} s`;
  }
  const label = socket ? "Steer" : "Start";
  if ($("send").textContent !== label) $("send").textContent = label;
  $("send").disabled = !model || (socket !== null && !(isLive && model.steerable));
  $("stop").disabled = !socket;
  $("opening").disabled = socket !== null;
  $("download").disabled = !video?.footage.chunks.length;
  $("placeholder").hidden = Boolean(video?.footage.codec);
  $("no-prompts").hidden = timeline.entries.length > 0;
  $("returning").hidden = !returningTo;
}

function showSettings(config) {
  const parts = [`${config.width}×${config.height}`, `${config.num_inference_steps} steps`, config.device];
  if ("seed" in config) parts.push(`seed ${config.seed}`);
  if (config.most_frames) parts.push(`at most ${config.most_frames} frames`);
  $("model").textContent = config.model;
  $("settings").textContent = [...parts, ...config.overrides].join(" · ");
  $("screen").style.setProperty("--ratio", config.width / config.height);
}

function showChunk(metadata, media) {
  const { footage, player } = video, made = metadata.frames_a_second;
  footage.add(metadata, media);
  player.arrived(metadata.due_in);
  $("speed").textContent = `${made.toFixed(made < 10 ? 1 : 0)} made, ${Number(footage.fps.toFixed(2))} played`;
  $("kv").textContent = amount(metadata.kv_bytes);
  if (made < footage.fps) say("slow", "Live. The model is slower than real time, so the video plays as its chunks come.");
  else say("live", "Live");
  if (footage.bytes > model.limits.stored_bytes) {
    video.ending = `Stopped, because the page keeps at most ${amount(model.limits.stored_bytes)} of video.`;
    send({ type: "session.stop" });
  }
}

// A session replaces the last one's video only once it has begun, so a refusal loses nothing.
function begin(config, prompt, image, sentAt) {
  video?.player.close();
  isLive = true;
  const footage = new Footage(config.fps);
  video = { footage, player: new Player($("video"), footage, complain), config, image };
  timeline.remove(() => true);
  timeline.add("start", prompt);
  timeline.latest.sentAt = sentAt;
  timeline.queued("start", 0, config.forks ? ["start"] : []);
  showSettings(config);
  say("loading", "Making the first chunk…");
}

function dataAddress(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

function start(prompt) {
  const [image] = $("image").files, sentAt = performance.now();
  if (image?.size > model.limits.image_bytes) {
    return complain(`The image has ${amount(image.size)}, and the limit is ${amount(model.limits.image_bytes)}. Choose a smaller one.`);
  }
  const url = address("v1/realtime/video");
  url.protocol = url.protocol.replace("http", "ws");
  const own = (socket = new WebSocket(url));
  let metadata, heardAt = performance.now(), lastError = null, wasOpen = false;
  own.binaryType = "arraybuffer";
  say("loading", "Connecting…");

  function end(state, text) {
    if (socket !== own) return;
    if (video) video.ending = null;
    clearInterval(pinging);
    own.onmessage = null;
    own.close();
    socket = null;
    isLive = false;
    cancelGoingBack();
    say(state, text + (video?.footage.chunks.length ? " What was made can be downloaded." : ""));
  }

  // A dead network does not close a socket, so a ping that stays unanswered counts as that.
  let askedAt = 0;
  const pinging = setInterval(() => {
    if (askedAt <= heardAt) askedAt = performance.now();
    if (performance.now() - askedAt > SILENT_FOR) end("lost", "The connection was lost.");
    else send({ type: "session.ping" });
  }, PING_EVERY);

  own.onopen = async () => {
    wasOpen = true;
    const message = { type: "session.start", prompt, records: true, seed: Number($("seed").value || -1) };
    try {
      if (image) message.image_reference = { image_url: await dataAddress(image) };
      send(message);
    } catch {
      end("refused", "The image cannot be read. Choose it again.");
    }
  };
  own.onmessage = ({ data }) => {
    heardAt = performance.now();
    if (data instanceof ArrayBuffer) return showChunk(metadata, data);
    const message = JSON.parse(data);
    switch (message.type) {
      case "session.waiting":
        return say("waiting", `Waiting. ${message.message} You are number ${message.position} in line.`);
      case "video.start":
        return begin(message.config, prompt, image, sentAt);
      case "video.chunk_metadata":
        return (metadata = message);
      case "session.interaction.queued":
        return timeline.queued(message.event_id, message.seconds, message.returnable_event_ids);
      case "session.rewound":
        video.footage.cut(message.chunks, message.record);
        timeline.rewound(message.event_id);
        return video.player.rewound();
      case "session.done":
        return end("ended", message.message ?? video?.ending ?? (message.stopped ? "Stopped." : "The video has reached its end."));
      case "error":
        lastError = message.message;
        if (message.event_id) timeline.remove((entry) => entry.id === message.event_id);
        if (isLive && video.player.isHeld && !returningTo) video.player.resume();
        return complain(message.message);
    }
  };
  own.onclose = ({ code }) => {
    if (lastError && [1008, 1011, 1013].includes(code)) {
      complain("");
      end("refused", `${isLive ? "Cut off" : "Refused"}. ${lastError}`);
    } else {
      end("lost", wasOpen ? "The connection was lost." : "The server cannot be reached, or has refused this page.");
    }
  };
}

function submit(prompt) {
  if (!model || !prompt.trim() || !$("seed").reportValidity()) return;
  $("prompt").value = prompt;
  complain("");
  noteUnknownWords();
  const longest = model.limits.prompt_characters;
  if ([...prompt].length > longest) return complain(`The prompt is too long. Shorten it to ${longest} characters.`);
  if (!socket) return start(prompt);
  if (!isLive) return;
  const interaction = { event_id: `prompt-${++promptsSent}`, event: { prompt }, instead_of: returningTo?.id };
  returningTo = null;
  timeline.add(interaction.event_id, prompt);
  send({ type: "session.interaction", interaction });
}

function noteUnknownWords() {
  const words = new Set($("prompt").value.toLowerCase().match(/[\p{L}\p{N}]+/gu));
  const unknown = model.vocabulary.length ? [...words].filter((word) => !model.vocabulary.includes(word)) : [];
  const known = model.vocabulary.join(" ");
  $("unknown").textContent = unknown.length ? `This small model does not know “${unknown.slice(0, 5).join(", ")}”. Its words are: ${known}.` : "";
}

function turn(direction) {
  const prompt = [$("prompt").value, model.captions[0]].find((text) => DIRECTION.test(text));
  const turned = prompt.replace(DIRECTION, direction);
  if (!isLive || returningTo || turned !== timeline.latest.text) submit(turned);
}

function goBack(entry) {
  returningTo = entry;
  video.player.hold(Math.max(0, Math.min(entry.seconds, video.footage.end - 1 / video.footage.fps)));
  $("returning-text").textContent = `Back at ${clock(entry.seconds)}. Your next prompt takes another path from here.`;
  $("prompt").value = entry.text;
  // A built-in model is steered by the arrow keys, which the prompt's box would take for itself.
  if (model.captions.length) return $("arrows").querySelector("button").focus();
  $("prompt").focus();
  $("prompt").select();
}

function cancelGoingBack() {
  returningTo = null;
  if (video?.player.isHeld) video.player.resume();
}

function download() {
  const words = timeline.entries[0].text.toLowerCase().match(/[a-z0-9]+/g) ?? ["video"];
  const stem = `magiflow-${words.join("-").slice(0, 40)}-${Date.now().toString(36)}`;
  const files = video.footage.files(stem);
  if (video.image) files.set(video.config.image_name, video.image);
  for (const link of $("files").querySelectorAll("a")) URL.revokeObjectURL(link.href);
  const links = [...files].map(([name, blob], index) => {
    const textContent = ["video", "record", "image"][index];
    return Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download: name, textContent });
  });
  const command = Object.assign(document.createElement("code"), { textContent: `magiflow generate --like ${stem}.mp4.json` });
  $("files").replaceChildren(`The first ${clock(video.footage.end)}: `, ...links, command);
  for (const link of links) link.click();
}

function offer() {
  showSettings(model);
  $("image-field").hidden = !model.takes_image;
  $("suggestions").hidden = !model.captions.length;
  $("prompt").value ||= model.captions[0] ?? "";
  $("captions").replaceChildren(
    ...model.captions.map((caption) => {
      const onclick = () => submit(caption);
      return Object.assign(document.createElement("button"), { type: "button", textContent: caption, onclick });
    }),
  );
}

async function meetServer() {
  try {
    const response = await fetch(address("v1/model"));
    if (!response.ok) return say("refused", `Refused. ${await response.text()}`);
    const isFirst = !model;
    model = await response.json();
    if (isFirst) offer();
    if (socket) return;
    if (model.ready) return say("ready", "Ready. Give a prompt to start.");
    say("loading", "The model is loading…");
  } catch {
    say("lost", "The server cannot be reached. Trying again…");
  }
  setTimeout(meetServer, 1000);
}

$("form").onsubmit = (event) => {
  event.preventDefault();
  submit($("prompt").value);
};
$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  submit($("prompt").value);
};
document.onkeydown = (event) => {
  if (event.key === "Escape") {
    $("prompt").blur(); // which frees the arrow keys
    return cancelGoingBack();
  }
  const isTyping = event.target.matches("input, textarea"), hasModifier = event.altKey || event.ctrlKey || event.metaKey;
  if (!event.key?.startsWith("Arrow") || isTyping || hasModifier || !isLive || !model.captions.length) return;
  event.preventDefault();
  if (!event.repeat) turn(event.key.slice("Arrow".length).toLowerCase());
};
for (const button of $("arrows").querySelectorAll("button")) button.onclick = () => turn(button.dataset.direction);
$("stop").onclick = () => (socket?.readyState === WebSocket.OPEN ? send({ type: "session.stop" }) : socket?.close());
$("cancel").onclick = cancelGoingBack;
$("download").onclick = download;
setInterval(draw, 50);
meetServer();
