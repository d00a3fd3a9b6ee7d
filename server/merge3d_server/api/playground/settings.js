// The question that is being typed, the settings, and the overview that they give.
import { read } from "./api.js";
import { $, guarded, latest } from "./page.js";
import { withScene } from "./scene.js";
import { on, state, update } from "./state.js";

const METHODS = {
  "merge3d-tuned": "Tuned on your frames",
  "merge3d-plus": "Blend similar tokens",
  merge3d: "As in the Merge3D paper",
  "visionzip-2d": "Baseline: by 2D attention",
  "visionzip-3d": "Baseline: by 3D attention",
  randomzip: "Baseline: at random",
};
const FIELDS = ["question", "retention", "method", "effort", "keyframes", "length", "temperature", "labels"];
const valueOf = (id) => ($(id).type === "checkbox" ? "checked" : "value");
const defaults = Object.fromEntries(FIELDS.map((id) => [id, $(id)[valueOf(id)]]));
const settings = () => ({ ...defaults, ...state.settings });
const nextSignal = latest();

export const setQuestion = (question) => update({ settings: { ...state.settings, question } });

/** The server's default stands in for a method that it does not have. */
function method() {
  const offered = state.limits?.methods ?? [];
  return offered.includes(settings().method) ? settings().method : offered[0];
}

export function sceneOptions() {
  const { retention, effort, keyframes } = settings();
  const options = { retention: retention / 100, encoder_retention: Number(effort) };
  if (method()) options.method = method();
  if (keyframes) options.keyframes = Number(keyframes);
  return options;
}

export function requestSettings() {
  const { labels, length, temperature } = settings();
  const merge3d = { ...sceneOptions(), frame_labels: labels };
  return { merge3d, max_tokens: Number(length), temperature: Number(temperature) };
}

/** If the server refuses the options, the frames are listed as it shows them by default. */
async function askForOverview() {
  const signal = nextSignal();
  const { id, revision, frames } = state.scene;
  if (!id) return update({ overview: { keyframes: [], focus: 0 } });
  if (!revision || !frames.length) return;
  const ask = async (options, isStandIn) => {
    const { keyframes, focus } = await withScene((id) => read(`v1/scenes/${id}?${new URLSearchParams(options)}`, { signal }));
    update({ overview: { keyframes: keyframes.map(({ index }) => index), focus, isStandIn } });
  };
  try {
    await ask(sceneOptions(), false);
  } catch (error) {
    if (error.status === 400) await ask({}, true);
    throw error;
  }
}

on(["scene"], askForOverview);

on(["limits"], ({ limits }) => {
  if (!limits) return;
  $("method").replaceChildren(...limits.methods.map((name) => new Option(`${METHODS[name]} (${name})`, name)));
  $("method").value = method();
  $("keyframes").max = limits.max_frames;
});

on(["settings"], () => {
  for (const [id, value] of Object.entries({ ...settings(), method: method() ?? "" })) {
    if ($(id)[valueOf(id)] !== value) $(id)[valueOf(id)] = value;
  }
  $("percent").textContent = $("retention").ariaValueText = `${settings().retention}%`;
});

$("form").oninput = ({ target: { id } }) => update({ settings: { ...state.settings, [id]: $(id)[valueOf(id)] } });
for (const id of ["retention", "method", "effort", "keyframes"]) $(id).onchange = guarded(askForOverview);
$("form").addEventListener("invalid", () => { $("form").querySelector("details").open = true; }, true);
