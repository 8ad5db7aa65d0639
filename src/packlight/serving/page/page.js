const byId = (id) => document.getElementById(id);
const copyOf = (id) => byId(id).content.firstElementChild.cloneNode(true);
const photos = new Set();
let key = "";
let lastAsked = Promise.resolve();

async function ask(route, options) {
  const response = await fetch(route, { ...options, headers: { "X-API-Key": key } }).catch(() => {
    throw new Error("The server does not answer. It may have stopped.");
  });
  if (response.status === 401) {
    byId("unlock").hidden = false;
    throw new Error(key ? "The server refused that API key." : "Enter this server's API key.");
  }
  const answer = await response.json().catch(() => ({ detail: `The server failed, with status ${response.status}.` }));
  if (!response.ok) throw new Error(answer.detail);
  return answer;
}

function complain(text) {
  byId("problem").textContent = text;
  byId("retry").hidden = !text || !byId("unlock").hidden;
}

// Returns whether the server answered.
async function listTasks() {
  try {
    const names = Object.keys(await ask("tasks"));
    const select = byId("task");
    const [first, ...listed] = select.options;
    const chosen = select.value;
    byId("unlock").hidden = true;
    complain("");
    if (JSON.stringify(names) !== JSON.stringify(listed.map(({ value }) => value))) {
      select.replaceChildren(first, ...names.map((name) => new Option(name, name, false, name === chosen)));
      byId("notice").textContent = select.value === chosen ? "" : `The pack no longer has the task ${chosen}.`;
    }
    return true;
  } catch (error) {
    complain(error.message);
    return false;
  }
}

function guess(entry, line) {
  const item = copyOf("guess");
  const elsewhere = entry.task && entry.task !== line.task;
  item.querySelector("bdi").textContent = elsewhere ? `${entry.label} (${entry.task})` : entry.label;
  item.querySelector("span").textContent = `${(100 * entry.score).toFixed(1)}%`;
  item.querySelector("progress").value = entry.score;
  return item;
}

const digits = (value) => value.toLocaleString("en", { maximumSignificantDigits: 4 });

// An answer's heading, and the scores to list under it.
function worded(line) {
  if ("value" in line) return [`${digits(line.value)} (90%: ${digits(line.low)} to ${digits(line.high)})`, []];
  if ("anomalous" in line) return [line.anomalous ? "Anomalous" : "Normal", [{ label: "anomaly score", score: line.score }]];
  if (!line.scores) return [line.label, line.top_k];
  const ranked = Object.entries(line.scores).map(([label, score]) => ({ label, score }));
  ranked.sort((one, other) => other.score - one.score);
  return [line.labels.join(", ") || "No label", ranked.filter(({ label }, place) => place < 5 || line.labels.includes(label))];
}

function show({ card, line, problem }) {
  const part = (selector) => card.querySelector(selector);
  const stranger = line?.known === false && !line.anomalous; // A large defect makes any image unknown.
  const [heading, entries] = line ? worded(line) : [problem ? "No answer" : "…", []];
  card.classList.toggle("stranger", stranger);
  part("h2").textContent = stranger ? "None of these" : heading;
  part(".task").textContent = line ? `${stranger ? "Nearest task" : "Task"}: ${line.task}` : "";
  part(".doubt").hidden = !stranger;
  part(".problem").textContent = problem ?? "";
  part(".retry").hidden = !problem;
  part("ol").replaceChildren(...entries.map((entry) => guess(entry, line)));
  Object.assign(part(".heat"), { hidden: !(line?.heat_map && byId("heat").checked), src: line?.heat_map ?? "data:," });
  if (line?.picture) Object.assign(part("img"), { hidden: false, src: line.picture });
}

const lacksAnswer = (photo) => photos.has(photo) && (!photo.line || (byId("heat").checked && !photo.line.heat_map));

// One at a time, so that a dropped album cannot overload the server.
function label(photo) {
  show(Object.assign(photo, { problem: null }));
  lastAsked = lastAsked.then(async () => {
    if (!lacksAnswer(photo)) return;
    const image = photo.card.querySelector("img");
    image.hidden = await image.decode().then(() => false, () => true); // As for TIFF, in most browsers.
    const body = new FormData();
    body.append("image", photo.file);
    body.append("task", photo.task);
    body.append("heat_map", byId("heat").checked);
    body.append("picture", image.hidden);
    try {
      photo.line = await ask("predict", { method: "POST", body });
    } catch (error) {
      photo.problem = error.message;
    }
    show(photo);
  });
}

// A photo keeps the task that was chosen when it was added.
function add(files) {
  const added = files.map((file) => ({ file, task: byId("task").value, card: copyOf("card") }));
  for (const photo of added) {
    const part = (selector) => photo.card.querySelector(selector);
    const address = URL.createObjectURL(photo.file);
    part("img").src = address;
    part(".file").textContent = photo.file.name;
    part(".retry").onclick = () => label(photo);
    part(".again").onclick = () => add([photo.file]);
    part(".remove").onclick = () => {
      photos.delete(photo);
      photo.card.remove();
      URL.revokeObjectURL(address);
    };
    photos.add(photo);
    label(photo);
  }
  byId("cards").prepend(...added.map(({ card }) => card));
  listTasks();
}

async function imagesIn(entry) {
  if (entry.name.startsWith(".")) return [];
  if (entry.isFile) {
    const file = await new Promise((resolve, reject) => entry.file(resolve, reject));
    return file.type.startsWith("image/") || /\.(hei[cf]|tiff?)$/i.test(file.name) ? [file] : [];
  }
  const reader = entry.createReader();
  const entries = [];
  // Each call gives up to a hundred more.
  for (let more; (more = await new Promise((resolve, reject) => reader.readEntries(resolve, reject))).length; ) {
    entries.push(...more);
  }
  entries.sort((one, other) => one.name.localeCompare(other.name));
  return (await Promise.all(entries.map(imagesIn))).flat();
}

async function retry() {
  if (await listTasks()) [...photos].filter(({ problem }) => problem).forEach(label);
}

byId("photos").addEventListener("change", ({ target }) => {
  add([...target.files]);
  target.value = "";
});
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", async (event) => {
  event.preventDefault();
  const dropped = [...event.dataTransfer.items].map((item) => {
    const entry = item.webkitGetAsEntry();
    return entry?.isDirectory ? imagesIn(entry) : (item.getAsFile() ?? []);
  });
  const files = (await Promise.all(dropped).catch(() => [])).flat();
  byId("notice").textContent = files.length ? "" : "No images could be read from what you dropped.";
  add(files);
});
byId("heat").addEventListener("change", () => [...photos].reverse().filter(({ line }) => line).forEach(label));
byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  key = byId("key").value.trim();
  retry();
});
byId("retry").addEventListener("click", retry);
for (const target of [window, byId("task")]) target.addEventListener("focus", listTasks);
listTasks();
