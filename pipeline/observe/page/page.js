"use strict";

// Names come from the user's model, so they only ever become text nodes.
const data = JSON.parse(document.getElementById("data").textContent);
const shown = data.measured ?? data.predicted;
const abstract = data.kind === "schedule";
const refused = data.kind === "refusal";
const crowded = data.devices.length > 8;

const passes = [
  { letter: "F", name: "forward", colour: "#4c8fe0" },
  { letter: "I", name: "input gradient", colour: "#2fa874" },
  { letter: "W", name: "weight gradient", colour: "#e0a526" },
  { letter: "B", name: "backward", colour: "#1f8a8a" },
  { letter: "U", name: "update", colour: "#9b6fd6" },
  { letter: "P", name: "prompt", colour: "#e07b39" },
  { letter: "D", name: "decode", colour: "#2a9d8f" },
];
const ink = { text: "#1c2430", faint: "#667080", grid: "#e6e9ee", idle: "#f1f3f6", alert: "#d9480f" };

// ---- Text

const rounded = (value) => String(Number(value.toPrecision(3)));
const percent = (share) => `${Math.round(100 * share)}%`;
const counted = (count, one, many = `${one}s`) => `${count} ${count === 1 ? one : many}`;

function timeText(time, digits = 3) {
  const text = (value) => String(Number(value.toPrecision(digits)));
  if (abstract || time === 0) return text(time);
  return time >= 1 ? `${text(time)} s` : time >= 1e-3 ? `${text(time * 1e3)} ms` : `${text(time * 1e6)} µs`;
}

function sizeText(bytes) {
  if (abstract) return rounded(Math.abs(bytes) < 1e-9 ? 0 : bytes);
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${rounded(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function fill(id, ...children) {
  const parent = document.getElementById(id);
  parent.hidden = false;
  parent.append(...children);
}

function table(headings, rows) {
  const line = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  return element("table", {}, line("th", headings), ...rows.map((cells) => line("td", cells)));
}

// ---- Data

const greatest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const total = (values) => values.reduce((a, b) => a + b, 0);

function unpack(chart) {
  const time = (tick) => (tick / 1e6) * chart.length;
  const groups = (flat, size, make) => Array.from({ length: flat.length / size }, (_, i) => make(flat.slice(i * size, (i + 1) * size)));
  for (const row of chart.rows) {
    row.bars = groups(row.bars, 5, ([start, end, pass, stage, batch]) => ({ start: time(start), end: time(end), pass: passes[pass], stage, batch }));
    row.memory = groups(row.memory, 2, ([tick, held]) => ({ time: time(tick), held }));
    row.busy = total(row.bars.map((bar) => bar.end - bar.start));
    row.peak = greatest(row.memory.map((level) => level.held));
  }
  chart.busy = total(chart.rows.map((row) => row.busy));
  chart.scale = 1;
}

unpack(data.predicted);
if (data.measured) {
  unpack(data.measured);
  // The planner goes by proportions, so the prediction is drawn with as much work as was measured.
  // Where waiting dwarfs the work, that would leave a sliver, so it is drawn as long as the measured step.
  data.predicted.byWork = data.measured.busy / data.measured.length > data.predicted.busy / data.predicted.length / 4;
  const measure = data.predicted.byWork ? "busy" : "length";
  data.predicted.scale = data.measured[measure] / data.predicted[measure] || 1;
}
const fullLength = Math.max(shown.length, data.predicted.length * data.predicted.scale) || 1;

// ---- Canvases

let view = { from: 0, to: fullLength };
let selection = null;
let litBatch = null;
const painters = [];
const repaint = () => painters.forEach((paint) => paint());

function showTooltip(event, text) {
  const tooltip = document.getElementById("tooltip");
  tooltip.hidden = !text;
  tooltip.textContent = text ?? "";
  tooltip.style.left = `${Math.min(event.clientX + 14, innerWidth - tooltip.offsetWidth - 20)}px`;
  tooltip.style.top = `${Math.min(event.clientY + 14, innerHeight - tooltip.offsetHeight - 4)}px`;
}

// `paint` gets the context and the width; `describe` gets a point and the width, and gives a tooltip or nothing.
function canvas(height, paint, describe) {
  const made = element("canvas", { style: `height: ${height}px` });
  painters.push(() => {
    made.width = made.clientWidth * devicePixelRatio;
    made.height = height * devicePixelRatio;
    const context = made.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(context, { font: "11px Inter, system-ui, sans-serif", textBaseline: "middle" });
    paint(context, made.clientWidth);
  });
  made.onpointermove = (event) => showTooltip(event, describe(event.offsetX, event.offsetY, made.clientWidth));
  made.onpointerleave = (event) => (light(null), showTooltip(event));
  return made;
}

function light(batch) {
  if (batch === litBatch) return;
  litBatch = batch;
  requestAnimationFrame(repaint);
}

function box(context, colour, ...rectangle) {
  context.fillStyle = colour;
  context.fillRect(...rectangle);
}

function label(context, text, x, y, textAlign, fillStyle = ink.faint) {
  Object.assign(context, { textAlign, fillStyle }).fillText(text, x, y);
}

function ticks(from, to, count) {
  const least = (to - from) / count;
  const step = [1, 2, 5, 10].map((factor) => factor * 10 ** Math.floor(Math.log10(least))).find((size) => size >= least);
  const first = Math.ceil(from / step);
  return Array.from({ length: Math.floor(to / step) - first + 1 }, (_, i) => (first + i) * step);
}

// ---- Timelines

const margin = { left: 74, right: 48 };
const xOf = (time, width) => margin.left + ((time - view.from) / (view.to - view.from)) * (width - margin.left - margin.right);
const timeAt = (x, width) => view.from + ((x - margin.left) / (width - margin.left - margin.right)) * (view.to - view.from);

function look(from, to) {
  const length = Math.min(Math.max(to - from, fullLength * 1e-5), fullLength);
  const start = Math.min(Math.max(from, 0), fullLength - length);
  view = { from: start, to: start + length };
  repaint();
}

function makeZoomable(made) {
  const at = (event) => timeAt(event.offsetX, made.clientWidth);
  made.ondblclick = () => look(0, fullLength);
  made.onpointerdown = (event) => (selection = [at(event), at(event)]);
  made.addEventListener("pointermove", (event) => {
    if (!selection) return;
    selection[1] = at(event);
    repaint();
  });
  made.addEventListener("wheel", (event) => {
    if (!event.ctrlKey && !event.shiftKey) return;
    event.preventDefault();
    const turn = (event.deltaY || event.deltaX) / 400;
    const [pivot, factor, shift] = [at(event), Math.exp(turn), turn * (view.to - view.from) / 2];
    if (event.ctrlKey) look(pivot - (pivot - view.from) * factor, pivot + (view.to - pivot) * factor);
    else look(view.from + shift, view.to + shift);
  }, { passive: false });
  return made;
}

addEventListener("pointerup", () => {
  if (!selection) return;
  const [from, to] = selection.sort((a, b) => a - b);
  selection = null;
  if (to - from > (view.to - view.from) / 200) look(from, to);
  else repaint();
});

const actionName = (bar) => (bar.pass.letter === "U" ? `${bar.stage} update` : `${bar.stage}${bar.pass.letter}${bar.batch}`);

function paintBars(context, width, row, scale, top, height) {
  for (const bar of row.bars) {
    const left = Math.max(xOf(bar.start * scale, width), margin.left);
    const size = Math.min(xOf(bar.end * scale, width), width - margin.right) - left;
    if (size <= 0) continue;
    context.globalAlpha = litBatch === null || (bar.batch === litBatch && bar.pass.letter !== "U") ? 1 : 0.3;
    box(context, bar.pass.colour, left, top, size > 4 ? size - 1 : Math.max(size, 0.6), height);
    const text = [actionName(bar), bar.pass.letter === "U" ? "U" : String(bar.batch)].find((one) => size > 6.5 * one.length + 4);
    if (text && height >= 10) label(context, text, left + size / 2, top + height / 2 + 0.5, "center", "#fff");
  }
  context.globalAlpha = 1;
}

function timeline(chart, title, note) {
  const pitch = Math.max(12, Math.min(36, Math.floor(200 / chart.rows.length)));
  const bottom = pitch * chart.rows.length;
  const paint = (context, width) => {
    chart.rows.forEach((row, rank) => {
      const [top, height] = [rank * pitch, pitch - (pitch > 14 ? 4 : 1)];
      box(context, ink.idle, margin.left, top, width - margin.left - margin.right, height);
      paintBars(context, width, row, chart.scale, top, height);
      label(context, data.devices[rank].name, margin.left - 8, top + height / 2, "right", ink.text);
      label(context, percent(row.busy / chart.length || 0), width - 6, top + height / 2, "right");
    });
    for (const time of ticks(view.from, view.to, width / 120)) {
      if (xOf(time, width) > width - margin.right - 16) continue;
      box(context, ink.faint, xOf(time, width), bottom, 1, 3);
      label(context, timeText(time, 7), xOf(time, width), bottom + 12, "center");
    }
    label(context, "busy", width - 6, bottom + 12, "right");
    if (selection) box(context, "#1c243030", xOf(selection[0], width), 0, xOf(selection[1], width) - xOf(selection[0], width), bottom);
  };
  const describe = (x, y, width) => {
    const [rank, time] = [Math.floor(y / pitch), timeAt(x, width) / chart.scale];
    const bar = x >= margin.left && chart.rows[rank]?.bars.find((one) => one.start <= time && time <= one.end);
    light(bar && bar.pass.letter !== "U" ? bar.batch : null);
    if (!bar) return undefined;
    return `${actionName(bar)} on ${data.devices[rank].name}
      ${bar.pass.name} of stage ${bar.stage}${bar.pass.letter === "U" ? "" : `, micro-batch ${bar.batch}`}
      ${timeText((bar.end - bar.start) * chart.scale)}, from ${timeText(bar.start * chart.scale, 5)}`;
  };
  fill("timelines", element("h3", {}, title, element("small", {}, note)), makeZoomable(canvas(bottom + 20, paint, describe)));
}

// ---- Memory and loss

function memoryChart(device, rank) {
  const { memory, peak } = shown.rows[rank];
  const height = crowded ? 40 : 72;
  const most = greatest(shown.rows.map((row, other) => Math.max(row.peak, data.devices[other].reserved ?? 0)));
  // A capacity far above all that is used would flatten the curves.
  const ceiling = 1.08 * (device.capacity <= 4 * most ? Math.max(device.capacity, peak) : most) || 1;
  const y = (held) => height * (1 - held / ceiling);
  const paint = (context, width) => {
    const x = (time) => ((time - view.from) / (view.to - view.from)) * width;
    box(context, ink.idle, 0, 0, width, height);
    const area = new Path2D(`M ${x(0)} ${height} ${memory.map((level) => `H ${x(level.time)} V ${y(level.held)}`).join(" ")} H ${x(shown.length)} V ${height}`);
    context.fillStyle = "#8db8ec";
    context.fill(area);
    if (device.reserved) box(context, ink.text, 0, y(device.reserved), width, 1);
    if (device.capacity) box(context, ink.alert, 0, y(device.capacity), width, 1.5);
  };
  const describe = (x, _, width) => {
    const time = view.from + (x / width) * (view.to - view.from);
    const level = memory.findLast((one) => one.time <= time) ?? memory[0];
    return `${sizeText(level.held)} in use at ${timeText(time)}${device.reserved ? `\n${sizeText(device.reserved)} reserved` : ""}`;
  };
  const amount = device.capacity ? `${sizeText(device.reserved ?? peak)} of ${sizeText(device.capacity)}` : `peak ${sizeText(peak)}`;
  return element("div", {}, element("h3", {}, device.name, element("small", {}, amount)), canvas(height, paint, describe));
}

function lossChart({ firstStep, losses, evaluations }) {
  const values = [...losses, ...evaluations.map(([, loss]) => loss)].filter(Number.isFinite);
  const [low, high] = [-greatest(values.map((loss) => -loss)), greatest(values)];
  const pad = (high - low) / 12 || 1;
  const count = Math.max(evaluations.length ? losses.length : losses.length - 1, 1);
  const x = (step, width) => margin.left + ((step - firstStep) / count) * (width - margin.left - margin.right);
  const y = (loss) => 150 * (1 - (loss - low + pad) / (high - low + 2 * pad));
  const paint = (context, width) => {
    for (const loss of ticks(low - pad, high + pad, 5)) {
      box(context, ink.grid, margin.left, y(loss), width - margin.left - margin.right, 1);
      label(context, String(Number(loss.toPrecision(6))), margin.left - 8, Math.max(y(loss), 6), "right");
    }
    for (const step of ticks(firstStep, firstStep + count, Math.min(count, 10))) label(context, `step ${step}`, x(step, width), 162, "center");
    for (const { step } of data.rebalances ?? []) {
      box(context, ink.alert, x(step, width), 0, 1, 150);
      label(context, "rebalance", x(step, width) + 4, 8, "left", ink.alert);
    }
    Object.assign(context, { strokeStyle: passes[0].colour, lineWidth: 2, lineCap: "round", lineJoin: "round" });
    context.stroke(new Path2D(`M ${losses.map((loss, i) => `${x(firstStep + i, width)} ${y(loss)}`).join(" L ")} h 0.1`));
    for (const [step, loss] of evaluations) box(context, passes[2].colour, x(step, width) - 3, y(loss) - 3, 6, 6);
  };
  const describe = (at, _, width) => {
    const index = Math.round(((at - margin.left) / (width - margin.left - margin.right)) * count);
    const evaluation = evaluations.find(([step]) => step === firstStep + index);
    const lines = [losses[index] !== undefined && `loss ${losses[index].toPrecision(6)}`, evaluation && `evaluation ${evaluation[1]?.toPrecision(6)}`].filter(Boolean);
    return lines.length ? [`step ${firstStep + index}`, ...lines].join("\n") : undefined;
  };
  return canvas(170, paint, describe);
}

// ---- The page

function showSummary() {
  document.title = `${data.title} · troupe`;
  fill("title", data.title);
  const kind = { training: "Training", inference: "Inference", generation: "Generation", schedule: "A simulated schedule", refusal: "The closest plan, which does not fit" }[data.kind];
  const facts = [data.measured || abstract || refused ? kind : `${kind}, as planned`, counted(data.devices.length, abstract ? "rank" : "device"),
    data.replicas > 1 && counted(data.replicas, "replica"), data.stages && counted(data.stages.length, "stage"), counted(data.microBatches, "micro-batch", "micro-batches"), data.schedule];
  fill("subtitle", facts.filter((fact) => fact && fact !== data.title).join(" · "));

  const figure = (value, caption) => fill("figures", element("div", {}, element("b", {}, value), element("small", {}, caption)));
  if (!refused) figure(timeText(shown.length), `${["inference", "generation"].includes(data.kind) ? "in all" : "for a step"}${data.measured || abstract ? "" : ", predicted"}`);
  if (!refused) figure(percent(shown.busy / shown.length / shown.rows.length || 0), "of the devices' time is work");
  if (abstract) figure(sizeText(greatest(shown.rows.map((row) => row.peak))), "micro-batches held at most");
  else figure(percent(greatest(data.devices.map((device, rank) => (device.reserved ?? shown.rows[rank].peak) / device.capacity))), "of the fullest device's memory");
  if (data.cacheTokens) figure(String(data.cacheTokens), "tokens fit in the pages");
  if (data.generatedTokens) figure(String(data.generatedTokens), "tokens were generated");
  if (data.training) figure(`${rounded(data.training.losses[0])} → ${rounded(data.training.losses.at(-1))}`, `loss over ${counted(data.training.losses.length, "step")}`);
}

function showTimelines() {
  const used = new Set(shown.rows.flatMap((row) => row.bars.map((bar) => bar.pass)));
  for (const pass of passes.filter((one) => used.has(one))) {
    fill("legend", element("span", {}, element("i", { style: `background: ${pass.colour}` }), pass.name));
  }
  if (data.measured) timeline(data.measured, "Measured", data.step === undefined ? "" : `step ${data.step}, of median length`);
  const scaled = `${timeText(data.predicted.length)}, scaled by ${rounded(data.predicted.scale)} to match the measured ${data.predicted.byWork ? "work" : "length"}`;
  timeline(data.predicted, abstract ? "Simulated" : "Predicted", data.measured ? scaled : "");
}

function showFindings() {
  for (const { share, headline, detail, remedy } of data.findings) {
    fill("findings", element("div", { className: "finding" },
      element("b", {}, percent(share), element("small", {}, "idle")),
      element("div", {}, element("h3", {}, headline), element("p", { className: "note" }, detail), element("p", {}, element("b", {}, "Try: "), remedy))));
  }
  if (!data.findings.length) fill("findings", element("p", {}, "The devices are hardly ever idle, so only faster nodes or more devices would help."));
}

function showStages() {
  const longest = greatest(data.stages.map((stage) => stage.forward + stage.backward)) || 1;
  const part = (time, pass) => element("i", { style: `width: ${(100 * time) / longest}%; background: ${pass.colour}` });
  fill("stages", table(["Stage", "Device", "Nodes", "From", "To", "Weights", "Time for a micro-batch", ""], data.stages.map((stage, index) => [
    `${index}${stage.recompute === "none" ? "" : `, recomputes ${stage.recompute}`}`, data.devices[stage.device].name, stage.nodes,
    ...[stage.first, stage.last].map((node, end) => (stage.modules ? element("span", { title: node }, stage.modules[end]) : node)),
    stage.weights === undefined ? "" : sizeText(stage.weights), refused ? "" : timeText(stage.forward + stage.backward),
    element("div", { className: "meter" }, part(stage.forward, passes[0]), part(stage.backward, passes[3]))])));
}

function showUses() {
  const colours = ["#4c8fe0", "#2fa874", "#9b6fd6", "#2a9d8f", "#e0a526", "#e07b39", "#98a2b3"];
  const uses = Object.keys(data.devices[0].uses).map((name, place) => ({ name, colour: colours[place] }))
    .filter(({ name }) => data.devices.some((device) => device.uses[name] > 0));
  const most = greatest(data.devices.map((device) => device.reserved)) || 1;
  const heading = ({ name, colour }) => element("span", { style: `border-bottom: 3px solid ${colour}` }, name);
  const part = (device) => ({ name, colour }) => element("i", { style: `width: ${(100 * device.uses[name]) / most}%; background: ${colour}` });
  fill("uses", table(["Device", ...uses.map(heading), "In all", "Capacity", ""], data.devices.map((device) => [
    device.name, ...uses.map(({ name }) => sizeText(device.uses[name])),
    element("b", { style: device.reserved > device.capacity ? `color: ${ink.alert}` : "" }, sizeText(device.reserved)),
    sizeText(device.capacity), element("div", { className: "meter" }, ...uses.map(part(device)))])));
}

function showRun() {
  showTimelines();
  showFindings();
  fill("memory-note", abstract ? "Activations, in micro-batches of one rank." : "In use over the same time. Black is what the plan reserves, and red the capacity, if it is near.");
  fill("memory", ...data.devices.map(memoryChart));
}

showSummary();
if (refused) for (const id of ["timelines", "findings", "memory"]) document.getElementById(id).parentElement.hidden = true;
else showRun();
if (data.devices[0].uses) showUses();
if (data.training) fill("loss", lossChart(data.training));
if (data.training?.evaluations.length) fill("loss-note", "Squares are evaluations.");
if (data.rebalances) {
  fill("rebalances", table([data.kind === "training" ? "Step" : "Micro-batch", "Because", "Moved", "Pause"],
    data.rebalances.map(({ step, reason, moved, pause }) => [step, reason, sizeText(moved), timeText(pause)])));
}
if (data.stages) showStages();
addEventListener("resize", repaint);
repaint();
