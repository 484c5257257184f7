// Shows the inbox's pictures one at a time. Names are users' text, so they only ever become text nodes.
"use strict";

const POLL_MS = 3000, PRELOADED = 5, MOST_BUTTONS = 60, DIGITS = "1234567890";
const REASONS = {
  unsure: "The model is unsure",
  unlike: "Unlike anything labelled so far",
  rare: "Perhaps of a rare class",
  random: "Drawn at random, to score its site",
};
const $ = (id) => document.getElementById(id);

let sheet = { pictures: [], classes: [] };
let shown = null; // it keeps its first guess, so that Enter never accepts one that was not read
let order = []; // names as they were first seen, so that a class keeps its digit and its place
let images = new Map();
let chosen = 0; // among the matches of what is typed
let insisted = null; // the look-alike name that was warned of
let busy = false, changes = 0, offline = false;

function say(text, isRefusal = false) {
  $("message").textContent = text;
  $("message").className = isRefusal ? "refused" : "";
}

async function ask(change) {
  try {
    const answer = await fetch("inbox.json", change && { method: "POST", body: JSON.stringify(change) });
    if (answer.ok) return await answer.json();
    say(await answer.text(), true);
  } catch {
    say("sunfed review has stopped. Start it again, and open the address that it prints.", true);
  }
  offline = true;
  return null;
}

async function poll() {
  const before = changes, fresh = busy || document.hidden ? null : await ask();
  if (fresh && changes === before) {
    if (offline) say("");
    offline = false;
    if (JSON.stringify(fresh) !== JSON.stringify(sheet)) take(fresh, shown?.id);
  }
  setTimeout(poll, POLL_MS);
}

async function change(what, id, name = "") {
  if (busy || !id) return;
  busy = true;
  changes++;
  const typed = $("typed").value, fresh = await ask({ do: what, id, name, insist: name === insisted });
  busy = false;
  if (!fresh) return;
  insisted = fresh.may_insist ? name : null;
  if (!fresh.refusal && $("typed").value.startsWith(typed)) $("typed").value = $("typed").value.slice(typed.length);
  chosen = 0;
  take(fresh, id);
  say(fresh.refusal ?? { label: `Labelled as ${textOf(name)}`, skip: "Skipped", undo: "Undone" }[what], !!fresh.refusal);
}

// A picture that has not appeared yet cannot have been judged.
const isSeen = () => shown && images.get(shown.id).complete;
const label = (name) => isSeen() && name && change("label", shown.id, name);
const skip = () => isSeen() && change("skip", shown.id);
const undo = () => change("undo", sheet.undo);
const textOf = (name) => sheet.classes.find((it) => it.name === name)?.text ?? name;
const hasDigits = () => !order.some((name) => /^\d/.test(name));

function take(fresh, wanted) {
  sheet = fresh;
  const names = new Set(sheet.classes.map((it) => it.name));
  order = [...new Set([...order.filter((name) => names.has(name)), ...names])];
  const next = sheet.pictures.find((it) => it.id === wanted) ?? sheet.pictures[0] ?? null;
  shown = next && next.id === shown?.id && names.has(shown.guess) ? shown : next;
  const ahead = shown ? [shown, ...sheet.pictures.slice(0, PRELOADED)] : [];
  images = new Map(ahead.map(({ id, file }) => [id, images.get(id) ?? image(id, file)]));
  draw();
}

function image(id, file) {
  const made = Object.assign(new Image(), { src: `pictures/${id}`, alt: file, title: file });
  made.onerror = () => (made.alt = `${file} cannot be shown. Skip it.`);
  made.onload = () => made.decode().catch(() => {});
  return made;
}

// What Enter and the buttons offer: the best matches first, and last a new class of that name.
function options() {
  const typed = $("typed").value.trim();
  if (!typed) return order.map((name) => ({ name }));
  const plain = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase().replace(/[-_\s]+/g, " ");
  const sought = plain(typed);
  const rank = (name) => {
    const text = plain(name);
    const fits = [name === typed, text === sought, text.startsWith(sought), text.includes(` ${sought}`)];
    return [...fits, text.includes(sought)].indexOf(true);
  };
  const found = order.map((name) => ({ name, rank: rank(name) })).filter((it) => it.rank >= 0);
  found.sort((one, other) => one.rank - other.rank).splice(MOST_BUTTONS - 1);
  return order.includes(typed) ? found : [...found, { name: typed, isNew: true }];
}

function forEnter() {
  if ($("typed").value.trim()) return options()[chosen];
  return shown?.guess ? { name: shown.guess } : null;
}

function fill(button, key, text) {
  const hint = key ? [Object.assign(document.createElement("kbd"), { textContent: key })] : [];
  button.replaceChildren(...hint, text);
  return button;
}

function draw() {
  const isTyping = !!$("typed").value.trim(), offered = options();
  const wording = ({ name, isNew }) => (isNew ? `New class “${name}”` : textOf(name));
  chosen = Math.max(0, Math.min(chosen, offered.length - 1));
  $("waiting").textContent = `${sheet.waiting} waiting`;
  $("picture").replaceChildren(shown ? images.get(shown.id) : "Nothing waits for a label. New pictures appear here.");
  const taken = shown?.taken.replace(/(....)(..)(..)T(..)(..).*/, "$1-$2-$3 $4:$5 UTC");
  $("caption").textContent = shown?.node ? `${REASONS[shown.reason]}\n${shown.node}, ${taken}` : (shown?.file ?? "");
  const ready = shown && forEnter();
  fill($("accept"), ready && "Enter", ready ? wording(ready) : "No guess yet").disabled = !ready;
  $("skip").disabled = !shown;
  $("undo").disabled = !sheet.undo;
  const buttons = offered.slice(0, MOST_BUTTONS).map((option, at) => {
    const text = wording(option);
    const button = fill(document.createElement("button"), !isTyping && hasDigits() && DIGITS[at], text);
    button.classList.toggle("chosen", isTyping ? at === chosen : option.name === shown?.guess);
    return Object.assign(button, { title: text, disabled: !shown, onclick: () => label(option.name) });
  });
  const more = offered.length - buttons.length;
  $("classes").replaceChildren(...buttons, more ? `Type for ${more} more` : "");
}

function actionFor(event) {
  const { key } = event, isEmpty = !$("typed").value;
  if (event.ctrlKey || event.metaKey) return key === "z" && isEmpty && undo;
  if (key === "Enter") return !event.target.closest("button") && (() => label(forEnter()?.name));
  if (key === "Escape") return () => (($("typed").value = ""), draw());
  if (!isEmpty) {
    const step = { ArrowDown: 1, ArrowUp: -1 }[key];
    return step && (() => ((chosen += step), draw()));
  }
  if (DIGITS.includes(key) && hasDigits()) return () => label(order[DIGITS.indexOf(key)]);
  return { ArrowLeft: undo, ArrowRight: skip }[key];
}

document.addEventListener("keydown", (event) => {
  if (event.isComposing || event.altKey || !event.key) return;
  const action = actionFor(event);
  if (action) {
    event.preventDefault();
    if (!event.repeat) action(); // a key that is held must not run through the inbox
  } else if (event.key.length === 1 && !event.ctrlKey && !event.metaKey) {
    if (event.key !== " " || !event.target.closest("button")) $("typed").focus();
  }
});
// A clicked button takes no focus, or the next Enter would press it again.
document.addEventListener("mousedown", (event) => event.target.closest("button") && event.preventDefault());
$("typed").oninput = () => ((chosen = 0), draw());
$("accept").onclick = () => label(forEnter()?.name);
$("skip").onclick = skip;
$("undo").onclick = undo;
poll();
