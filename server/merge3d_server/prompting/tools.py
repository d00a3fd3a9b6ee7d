"""Tools as text, for a chat template that would leave them out, as Qwen2.5-VL's does.

The tags are those that Qwen's models were trained on, and that vLLM's `hermes` parser reads.
"""

import json
from typing import Any

Turn = dict[str, Any]


def spell_out(turns: list[Turn], tools: list[Any] | None) -> list[Turn]:
    turns = list(map(_as_text, turns))
    if not tools:
        return turns
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    offer = _text(
        f"# Tools\n\nYou can call these functions:\n<tools>\n{listed}\n</tools>\n\n"
        "Write each call as a JSON object within tags:\n<tool_call>\n"
        '{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>'
    )
    if turns and turns[0]["role"] == "system":
        return [turns[0] | {"content": [*turns[0]["content"], _text("\n\n"), offer]}, *turns[1:]]
    return [{"role": "system", "content": [offer]}, *turns]


def as_parts(content: str | list[Any]) -> list[Any]:
    return [_text(content)] if isinstance(content, str) else content


def _as_text(turn: Turn) -> Turn:
    parts = list(as_parts(turn["content"]))
    if turn["role"] == "tool":
        result = [_text("<tool_response>\n"), *parts, _text("\n</tool_response>")]
        return {"role": "user", "content": result}
    for call in turn.get("tool_calls", ()):
        function = {key: call["function"].get(key) for key in ("name", "arguments")}
        written = json.dumps(function, ensure_ascii=False)
        parts.append(_text(f"<tool_call>\n{written}\n</tool_call>"))
    return turn | {"content": parts or [_text("")]}


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
