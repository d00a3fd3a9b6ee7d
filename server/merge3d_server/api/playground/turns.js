// The conversation on the page, and its form.
import { ask, compare, stop } from "./conversation.js";
import { pictureOf } from "./frames.js";
import { $, counted, element, guarded } from "./page.js";
import { requestSettings } from "./settings.js";
import { on, state, update } from "./state.js";

const ENDINGS = {
  waiting: "Waiting for the first word…",
  writing: "Writing…",
  length: "Cut off at the length limit.",
  stopped: "Stopped before the end.",
  failed: "Failed before the end.",
};
const parts = new WeakMap(); // each reply's elements that change as it is written
let isFollowing = true; // until the user scrolls

function facts({ settings, counts, timing }) {
  const { retention, encoder_retention: effort, method, frame_labels: labels } = settings.merge3d;
  const kept = `${Math.round(100 * retention)}% kept${method ? ` by ${method}` : ""}`;
  const how = [
    retention === 1 && effort === 1 ? "Uncompressed" : kept,
    effort < 1 && "fast reading",
    labels && "numbered frames",
    settings.temperature > 0 && `temperature ${settings.temperature}`,
  ];
  const times = timing && `first word ${timing.first ?? timing.total} s, total ${timing.total} s, ${counted(timing.tokens, "answer token")}`;
  return [how.filter(Boolean).join(", "), counts, times, timing?.cold && "timed with nothing cached"].filter(Boolean).join("; ");
}

function fill(reply) {
  const { answer, ending, summary } = parts.get(reply);
  const isOpen = reply.end === "waiting" || reply.end === "writing";
  answer.textContent = reply.text;
  ending.textContent = isOpen && reply.isThinking ? "Thinking…" : ENDINGS[reply.end] ?? "";
  ending.className = isOpen ? "" : "unfinished";
  summary.textContent = facts(reply);
}

function drawReply(reply, isCurrent) {
  const answer = element("div", { className: "answer" });
  const ending = element("small");
  const summary = element("small", { className: "facts" });
  parts.set(reply, { answer, ending, summary });
  fill(reply);
  const measured = (reply.measurements ?? []).map(({ text }) => element("div", { className: "measured" }, `Measured: ${text}`));
  const chosen = isCurrent ? reply.chosen ?? [] : [];
  const pictures = element("ol", { className: "pictures", ariaLabel: "Chosen for this turn" }, ...chosen.map((index) => pictureOf(index)));
  const caption = chosen.length > 0 && element("small", {}, "Frames chosen for this conversation:");
  return element("div", { className: "reply" }, answer, ending, ...measured, caption, pictures, summary);
}

function drawTurn(turn) {
  const { edition, frames, revision } = state.scene;
  const isCurrent = turn.edition === edition;
  const isShown = Boolean(isCurrent && revision && frames.length);
  const [first, second] = turn.replies;
  const { retention, encoder_retention: effort } = first.settings.merge3d;
  const canCompare = isCurrent && Math.min(retention, effort) < 1 && first.timing && !second?.timing;
  const button = { className: "quiet", disabled: Boolean(state.running), onclick: guarded(() => follow(compare(turn))) };
  return element("li", {},
    element("strong", {}, turn.question),
    element("div", { className: "answers" }, ...turn.replies.map((reply) => drawReply(reply, isShown && reply === first))),
    !isCurrent && turn.edition && element("small", {}, "Asked before the scene changed."),
    canCompare && element("button", button, "Compare with uncompressed"));
}

function follow(answering) {
  isFollowing = true;
  return answering;
}

let written = null; // the reply that is being written, or was a moment ago

on(["turns", "scene"], ({ turns }) => {
  const { scrollTop } = $("turns");
  $("turns").replaceChildren(...turns.map(drawTurn));
  $("turns").scrollTop = written ? scrollTop : $("turns").scrollHeight;
});

on(["running"], ({ running }) => {
  $("ask").disabled = Boolean(running);
  $("stop").disabled = !running;
  const reply = running?.reply ?? written;
  written = running?.reply ?? null;
  const own = parts.get(reply);
  if (!own) return;
  fill(reply);
  if (isFollowing) own.summary.scrollIntoView({ block: "nearest" });
  if (isFollowing && running) own.ending.scrollIntoView({ block: "nearest" });
});

for (const kind of ["wheel", "touchmove"]) addEventListener(kind, () => { isFollowing = false; }, { passive: true });

$("form").onsubmit = guarded(() => {
  const question = $("question").value.trim();
  $("question").focus();
  return question && follow(ask(question, requestSettings()));
});
$("ask").onclick = (event) => { if (event.detail > 1) event.preventDefault(); };
$("stop").onclick = stop;
addEventListener("beforeunload", stop); // or the answer would count as failed
$("restart").onclick = guarded(() => {
  if (!state.turns.length || !confirm("Erase this conversation?")) return;
  stop();
  update({ turns: [] });
});
