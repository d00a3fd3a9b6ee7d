// Turns of a conversation. Each reply keeps the settings, counts and times that it was made with.
import { call, events } from "./api.js";
import { remember } from "./memory.js";
import { $, counted, element, guarded } from "./page.js";
import { showBoxes } from "./plan.js";
import { scene, withScene } from "./scene.js";

const ENDINGS = {
  waiting: "Waiting for the first word…",
  writing: "Writing…",
  length: "Cut off at the length limit.",
  stopped: "Stopped before the end.",
  failed: "Failed before the end.",
};
let turns = []; // each { question, scene, replies }; a second reply is the uncompressed one
let running = null;

export const stop = () => running?.abort();

export function restoreTurns(kept = []) {
  stop();
  turns = kept;
  for (const reply of turns.flatMap((turn) => turn.replies)) if (["waiting", "writing"].includes(reply.end)) reply.end = "stopped";
  drawTurns();
  return remember("turns", turns);
}

/** Whether a turn was about the frames that the scene has now. */
const signature = () => JSON.stringify(scene.frames.map(({ source, time }) => [source, time]));

export async function ask(question, settings) {
  if (running) return;
  const turn = { question, replies: [] };
  turns.push(turn);
  try {
    await answer(turn, settings);
  } finally {
    if (!turn.replies.length) await restoreTurns(turns.filter((other) => other !== turn));
  }
}

function compare(turn) {
  const { settings } = turn.replies[0];
  return answer(turn, { ...settings, merge3d: { ...settings.merge3d, retention: 1, encoder_retention: 1 } });
}

function messages(turn, id) {
  const earlier = turns.slice(0, turns.indexOf(turn)).filter(({ replies }) => replies[0]?.text);
  const all = earlier.flatMap(({ question, replies }) => [{ role: "user", content: question }, { role: "assistant", content: replies[0].text }]);
  const [first, ...rest] = [...all, { role: "user", content: turn.question }];
  return [{ ...first, content: [{ type: "image_url", image_url: { url: `scene:${id}` } }, { type: "text", text: first.content }] }, ...rest];
}

async function answer(turn, settings) {
  const { signal } = (running = new AbortController());
  const reply = { settings, text: "", end: "waiting" };
  let start = performance.now();
  const seconds = () => ((performance.now() - start) / 1000).toFixed(2);
  turn.replies.push(reply);
  drawTurns();
  try {
    const response = await withScene((id) => {
      [start, turn.scene] = [performance.now(), signature()];
      const json = { ...settings, messages: messages(turn, id), stream: true, stream_options: { include_usage: true } };
      return call("v1/chat/completions", { json, signal });
    });
    const header = (name) => response.headers.get(`X-${name}`);
    const seen = header("Keyframes")?.split(",").map(Number) ?? [...Array(Number(header("Frames"))).keys()];
    reply.counts = `${counted(seen.length, "frame")}, ${header("Visual-Tokens-Before")} → ${header("Visual-Tokens-After")} visual tokens`;
    let finish;
    for await (const { choices: [choice], usage } of events(response)) {
      reply.text = (reply.text + (choice?.delta.content ?? "")).trimStart();
      if (reply.text) [reply.first, reply.end] = [reply.first ?? seconds(), "writing"];
      [finish, reply.tokens] = [choice?.finish_reason ?? finish, usage?.completion_tokens ?? reply.tokens];
      drawReply(reply);
    }
    [reply.end, reply.total] = [["stop", "length"].includes(finish) ? finish : "failed", seconds()];
    if (reply === turn.replies[0]) await showBoxes(reply.text, seen);
  } catch (error) {
    reply.end = signal.aborted ? "stopped" : "failed";
    if (!reply.text && !signal.aborted) turn.replies.pop();
    throw error;
  } finally {
    running = null;
    drawTurns();
    await remember("turns", turns);
  }
}

const shown = new WeakMap(); // each reply's element

function drawReply(reply) {
  const { merge3d: { retention, encoder_retention: effort, method, frame_labels: labels }, temperature } = reply.settings;
  const how = [
    retention === 1 && effort === 1 ? "Uncompressed" : `${Math.round(100 * retention)}% kept by ${method}`,
    effort < 1 && "fast reading", labels && "numbered frames", temperature > 0 && `temperature ${temperature}`,
  ];
  const times = reply.total && `first word ${reply.first ?? reply.total} s, total ${reply.total} s, ${counted(reply.tokens, "answer token")}`;
  const node = shown.get(reply) ?? shown.set(reply, element("div", { className: "reply" })).get(reply);
  node.replaceChildren(
    element("div", { className: "answer" }, reply.text),
    element("small", { className: ["waiting", "writing"].includes(reply.end) ? "" : "unfinished" }, ENDINGS[reply.end]),
    element("small", { className: "facts" }, [how.filter(Boolean).join(", "), reply.counts, times].filter(Boolean).join("; ")),
  );
  return node;
}

export function drawTurns() {
  $("turns").replaceChildren(...turns.map((turn) => {
    const [current, options] = [turn.scene === signature(), turn.replies[0]?.settings.merge3d];
    const comparable = current && turn.replies.length === 1 && Math.min(options.retention, options.encoder_retention) < 1;
    return element("li", {},
      element("strong", {}, turn.question),
      element("div", { className: "answers" }, ...turn.replies.map(drawReply)),
      turn.scene && !current && element("small", {}, "Asked before the scene changed."),
      comparable && element("button", { className: "quiet", disabled: !!running, onclick: guarded(() => compare(turn)) }, "Compare with uncompressed"));
  }));
  $("turns").scrollTop = $("turns").scrollHeight;
  [$("ask").disabled, $("stop").disabled] = [!!running, !running];
}
