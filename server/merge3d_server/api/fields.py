"""Fields of OpenAI's and vLLM's API that would be accepted here, and then ignored."""

from typing import Any

from merge3d.errors import InputError

_HISTORY = "no response is kept, so send the whole conversation each time"
# A field, the values that ask for nothing, and why no other can be honoured.
_UNSUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    **dict.fromkeys(
        (
            *("store", "previous_response_id", "previous_input_messages", "conversation"),
            *("background", "background_options", "context_management", "storage_routing"),
        ),
        ((), _HISTORY),
    ),
    **dict.fromkeys(("audio", "image", "modalities"), ((["text"],), "answers are text")),
    **dict.fromkeys(("functions", "function_call"), (("none",), "use tools and tool_choice")),
    **dict.fromkeys(
        ("web_search_options", "max_tool_calls", "moderation", "access_programs"),
        ((), "the server runs no tools or services of its own"),
    ),
    **dict.fromkeys(
        ("prompt_cache_options", "prompt_cache_retention"),
        (("in_memory", "in-memory"), "prompts are cached in memory until their room is needed"),
    ),
    **dict.fromkeys(("verbosity", "text.verbosity"), (("medium",), "ask for it in the prompt")),
    **dict.fromkeys(
        ("reasoning_effort", "reasoning.effort"), (("none",), "these models have no such setting")
    ),
    "prediction": ((), "predicted outputs are not used"),
    "service_tier": (("auto", "default"), "there is one tier"),
}
_LOST_IN_BEAM_SEARCH = (
    *("stop", "stop_token_ids", "logit_bias", "allowed_token_ids"),
    *("bad_words", "min_tokens", "presence_penalty", "frequency_penalty"),
)


def check_fields(request: Any) -> None:
    for name, (neutral, reason) in _UNSUPPORTED.items():
        field, _, inner = name.partition(".")
        value = getattr(request, field, None)
        value = getattr(value, inner, None) if inner else value
        if value not in (None, False, "", [], *neutral):
            raise InputError(f"{name} is not supported: {reason}")
    for tool in request.tools or ():
        if tool.type not in ("function", "custom", "namespace"):
            raise InputError(f"tools of type {tool.type} are not supported: send functions")

    grammars = []
    if request.extract_structured_outputs():
        grammars.append("structured_outputs" if request.structured_outputs else "response_format")
    if request.tools and request.tool_choice not in ("auto", "none", None):
        grammars.append("tool_choice")
    if getattr(request, "use_beam_search", False):
        for name in (*grammars, *filter(vars(request).get, _LOST_IN_BEAM_SEARCH)):
            raise InputError(f"{name} cannot be used with use_beam_search")
    # Either could forbid every token that the grammar allows.
    for name in filter(vars(request).get, ("allowed_token_ids", "bad_words") if grammars else ()):
        raise InputError(f"{name} cannot be used with {grammars[0]}")
