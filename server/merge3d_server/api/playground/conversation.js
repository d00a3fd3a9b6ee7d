// Asking. Each reply keeps the settings, counts and times that it was made with.
import { call, events, read } from "./api.js";
import { findBoxes } from "./geometry.js";
import { counted } from "./page.js";
import { retry, withScene } from "./scene.js";
import { setQuestion } from "./settings.js";
import { keep, state, update } from "./state.js";

const KEEP_MS = 250; // between two writes of an answer to the browser's database
const newReply = (settings) => ({ settings, text: "", end: "waiting" });

export const stop = () => state.running?.controller.abort();

/** A question that gets no answer goes back into its box. */
export async function ask(question, settings) {
  if (state.running) return;
  const reply = newReply(settings);
  const turn = { question, edition: state.scene.edition, replies: [reply] };
  update({ turns: [...state.turns, turn] });
  setQuestion("");
  try {
    await run(reply, async (signal) => {
      if (state.pending.length) await retry();
      await write(turn, reply, { signal });
    });
  } catch (error) {
    if (reply.end === "failed" && !reply.text) {
      update({ turns: state.turns.filter((other) => other !== turn) });
      setQuestion([question, state.settings.question].filter(Boolean).join("\n"));
    }
    throw error;
  }
  await placeOnPlan(turn, reply);
}

/** Both settings are timed on frames that the server treats as new, since one of them usually was. */
export function compare(turn) {
  if (state.running) return;
  const [first] = turn.replies;
  const merge3d = { ...first.settings.merge3d, retention: 1, encoder_retention: 1 };
  const exact = newReply({ ...first.settings, merge3d });
  turn.replies = [first, exact];
  return run(exact, async (signal) => {
    const again = newReply(first.settings);
    await write(turn, again, { signal, cold: true });
    first.timing = again.timing;
    update({ turns: state.turns });
    await write(turn, exact, { signal, cold: true });
  });
}

async function run(reply, work) {
  const controller = new AbortController();
  update({ running: { reply, controller }, turns: state.turns });
  try {
    await work(controller.signal);
  } catch (error) {
    reply.end = controller.signal.aborted ? "stopped" : "failed";
    throw error;
  } finally {
    update({ running: null, turns: state.turns });
  }
}

function messages(turn, id) {
  const all = [];
  for (const { question, replies: [reply] } of state.turns.slice(0, state.turns.indexOf(turn))) {
    if (reply.text) all.push({ role: "user", content: question }, { role: "assistant", content: reply.text });
  }
  all.push({ role: "user", content: turn.question });
  all[0].content = [{ type: "image_url", image_url: { url: `scene:${id}` } }, { type: "text", text: all[0].content }];
  return all;
}

async function write(turn, reply, { signal, cold = false }) {
  let start;
  const seconds = () => ((performance.now() - start) / 1000).toFixed(2);
  const send = (id) => {
    start = performance.now();
    turn.edition = state.scene.edition;
    const json = { ...reply.settings, messages: messages(turn, id), stream: true, stream_options: { include_usage: true } };
    return call("v1/chat/completions", { json, signal, cold });
  };
  const response = await withScene(send, { asShown: cold });
  const header = (name) => response.headers.get(`X-${name}`);
  reply.seen = header("Keyframes")?.split(",").map(Number) ?? [...Array(Number(header("Frames"))).keys()];
  reply.chosen = reply.seen.slice(reply.seen.length - Number(header("Focus-Frames")));
  reply.counts = `${counted(reply.seen.length, "frame")}, ${header("Visual-Tokens-Before")} → ${header("Visual-Tokens-After")} visual tokens`;

  const timing = { cold };
  let finish;
  let kept = 0;
  for await (const { choices: [choice], usage, measurements } of events(response)) {
    reply.measurements ??= measurements;
    reply.text = (reply.text + (choice?.delta.content ?? "")).trimStart();
    reply.isThinking = !reply.text && Boolean(reply.isThinking || choice?.delta.reasoning);
    finish = choice?.finish_reason ?? finish;
    timing.tokens = usage?.completion_tokens ?? timing.tokens;
    if (reply.text) {
      timing.first ??= seconds();
      reply.end = "writing";
    }
    update({ running: state.running });
    if (reply.text && performance.now() - kept > KEEP_MS) {
      keep(["turns"]);
      kept = performance.now();
    }
  }
  reply.timing = { ...timing, total: seconds() };
  reply.end = ["stop", "length"].includes(finish) ? finish : "failed";
}

/** What was measured, and the boxes that the answer gives. With no poses, only one camera's share a plan. */
async function placeOnPlan(turn, { text, seen, measurements = [] }) {
  const isCurrent = () => turn.edition === state.scene.edition;
  const found = findBoxes(text).filter(({ frame }) => frame in seen);
  let boxes = measurements.flatMap(({ objects }) => objects).map(({ label, bbox_3d }) => ({ name: label, box: bbox_3d }));
  if (state.scene.metres) {
    const locate = async ({ name, frame, target }) => {
      const json = { frame: seen[frame], ...target };
      const { point, bbox_3d } = await read(`v1/scenes/${state.scene.id}/locate`, { json });
      return { name, box: bbox_3d ?? [...point, 0.1, 0.1, 0.1, 0, 0, 0] };
    };
    const placed = await Promise.allSettled(found.map(locate));
    boxes.push(...placed.flatMap(({ value }) => value ?? []));
  } else {
    const inOneCamera = found.filter(({ frame }) => frame === found[0].frame);
    boxes = inOneCamera.map(({ name, target }) => ({ name, box: target.bbox_3d }));
  }
  if (isCurrent()) update({ boxes: boxes.filter(({ box }) => box) });
}
