const byId = (id) => document.getElementById(id);
const copyOf = (id) => byId(id).content.firstElementChild.cloneNode(true);
const photos = [];
let lastAsked = Promise.resolve();

async function ask(route, options) {
  const response = await fetch(route, { ...options, headers: { "X-API-Key": byId("key").value } });
  if (response.status === 401) byId("unlock").hidden = false;
  const answer = await response.json().catch(() => ({ detail: response.statusText }));
  if (!response.ok) throw new Error(answer.detail);
  return answer;
}

async function listTasks() {
  try {
    const names = Object.keys(await ask("tasks"));
    const select = byId("task");
    select.replaceChildren(select.options[0], ...names.map((name) => new Option(name, name)));
    byId("unlock").hidden = true;
    byId("problem").textContent = "";
  } catch (error) {
    byId("problem").textContent = byId("unlock").hidden ? error.message : "Enter this server's API key.";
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

function show(card, { title, line, problem = "" }) {
  const stranger = line?.known === false;
  card.classList.toggle("stranger", stranger);
  card.querySelector("h2").textContent = stranger ? "None of these" : (title ?? line.label);
  card.querySelector(".task").textContent = line ? `${stranger ? "Nearest task" : "Task"}: ${line.task}` : "";
  Object.assign(card.querySelector(".heat"), { hidden: !line?.heat_map, src: line?.heat_map ?? "data:," });
  card.querySelector(".problem").textContent = problem;
  card.querySelector("ol").replaceChildren(...(line?.top_k ?? []).map((entry) => guess(entry, line)));
}

// One at a time, so that a dropped album cannot overload the server and the latest answer comes last.
function label({ file, card }) {
  show(card, { title: "…" });
  lastAsked = lastAsked.then(async () => {
    const body = new FormData();
    body.append("image", file);
    body.append("task", byId("task").value);
    body.append("heat_map", byId("heat").checked);
    try {
      show(card, { line: await ask("predict", { method: "POST", body }) });
    } catch (error) {
      show(card, { title: "No answer", problem: error.message });
    }
  });
}

function add(files) {
  const added = [...files].map((file) => ({ file, card: copyOf("card") }));
  for (const { file, card } of added) {
    card.querySelector("img").src = URL.createObjectURL(file);
    card.querySelector(".file").textContent = file.name;
  }
  byId("cards").prepend(...added.map(({ card }) => card));
  photos.unshift(...added);
  added.forEach(label);
}

byId("photos").addEventListener("change", ({ target }) => {
  add(target.files);
  target.value = "";
});
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", (event) => {
  event.preventDefault();
  add(event.dataTransfer.files);
});
for (const id of ["task", "heat"]) byId(id).addEventListener("change", () => photos.forEach(label));
byId("unlock").addEventListener("submit", async (event) => {
  event.preventDefault();
  await listTasks();
  photos.forEach(label);
});
listTasks();
