"""Each shape of conversation that OpenAI's API allows, and stock vLLM's prompt for it."""

from contextlib import contextmanager
from copy import deepcopy

from vllm.config import ModelConfig, VllmConfig
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.renderers import renderer_from_config

from tests.support.calls import picture, user
from tests.support.samples import encode

FRAME = encode(picture(0, (64, 64)))
SIDE = {"type": "object", "properties": {"side": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "turn", "parameters": SIDE}}]


def turn(role, *items):
    """One string stays a string. Anything else becomes a list of parts."""
    plain = len(items) == 1 and isinstance(items[0], str)
    return {"role": role, "content": items[0] if plain else user(*items)["content"]}


def calls(*arguments, **fields):
    made = [
        {"id": str(number), "type": "function", "function": {"name": "turn", "arguments": each}}
        for number, each in enumerate(arguments)
    ]
    return {"role": "assistant", "tool_calls": made, **fields}


def result(*items):
    return turn("tool", *items) | {"tool_call_id": "0"}


ASKED, LEFT = turn("user", FRAME, "Where?"), '{"side":"left"}'
WITHOUT_TOOLS = {
    "text alone": [turn("user", "Hello.")],
    "an empty turn": [turn("user", ""), turn("assistant", ""), ASKED],
    "several parts": [turn("system", "a", "b"), turn("user", "c", FRAME, "d", "e", FRAME)],
    "a developer": [turn("developer", "Be brief."), ASKED],
    "a developer in parts": [turn("developer", "Be", "brief."), ASKED],
    "a system and a developer": [turn("system", "a", "b"), turn("developer", "Be brief."), ASKED],
    "a late developer": [ASKED, turn("assistant", "Here."), turn("developer", "Be brief."), ASKED],
    "an empty developer": [ASKED, turn("developer", ""), ASKED],
    "a late system": [turn("system", "a"), ASKED, turn("system", "b"), turn("user", "Why?")],
    "names": [ASKED | {"name": "ada"}, turn("assistant", "Here.") | {"name": "bot"}, ASKED],
    "a refusal": [ASKED, turn("assistant", {"type": "refusal", "refusal": "No."}), ASKED],
    "no calls": [ASKED, calls(content="Here."), ASKED],
}
WITH_TOOLS = {
    "tools and a developer": [turn("system", "a"), turn("developer", "Be brief."), ASKED],
    "only a call": [ASKED, calls(LEFT), result("Done.")],
    "a call with null": [ASKED, calls(LEFT, content=None), result("Done.")],
    "a call with empty text": [ASKED, calls(LEFT, content=""), result("Done.")],
    "a call with text": [ASKED, calls(LEFT, content="I turn."), result("a", "b")],
    "several calls": [ASKED, calls('{"side":"\\u00e9"}', ""), result("a"), result(""), ASKED],
    "broken arguments": [ASKED, calls('{"side', "[1]"), result("a")],
    "a frame as a result": [ASKED, calls(LEFT), result("Look:", FRAME)],
}
BODIES = {name: {"messages": messages} for name, messages in WITHOUT_TOOLS.items()}
BODIES |= {name: {"messages": messages, "tools": TOOLS} for name, messages in WITH_TOOLS.items()}


@contextmanager
def stock_renderer(folder):
    renderer = renderer_from_config(VllmConfig(ModelConfig(str(folder), max_model_len=4096)))
    yield renderer
    renderer.shutdown()


def stock_prompts(renderer, template):
    """Each body's text, with one marker for each frame."""
    prompts = {}
    for name, body in BODIES.items():
        request = ChatCompletionRequest(**deepcopy(body))
        tools = [tool.model_dump() for tool in request.tools] if request.tools else None
        params = request.build_chat_params(template, "auto")
        params = params.with_defaults({"tools": tools, "tokenize": False})
        prompts[name] = renderer.render_messages(request.messages, params)[1]["prompt"]
    return prompts
