"""The one chat template that every request uses."""

from argparse import Namespace

from transformers import AutoTokenizer

from merge3d.backbones.layout import Layout
from merge3d.prompt import own_template
from merge3d_server.adapters.api import load_chat_template

_PROBE = [{"role": "user", "content": [*[{"type": "image"}] * 2, {"type": "text", "text": "?"}]}]


def chat_template(args: Namespace, layout: Layout) -> str:
    """The operator's, or else the processor's, or else the tokenizer's.

    A fine-tune's tokenizer often keeps the text-only template that it was trained with, and vLLM
    would switch to that one for a request with tools.
    """
    hub = {"revision": args.tokenizer_revision or args.revision, "trust_remote_code": False}
    tokenizer = AutoTokenizer.from_pretrained(source := args.tokenizer or args.model, **hub)
    template = load_chat_template(args.chat_template)
    template = template or own_template(source, **hub)
    try:
        template = tokenizer.get_chat_template(template)
        ids = tokenizer.apply_chat_template(_PROBE, chat_template=template, return_dict=False)
        if (markers := ids.count(layout.frame_id)) != 2:
            raise ValueError(f"it marks {markers} of 2 frames")
    except Exception as error:  # a template can raise anything
        raise ValueError(
            f"the chat template cannot write a prompt with frames ({error}): "
            "give one that can with --chat-template"
        ) from None
    return template
