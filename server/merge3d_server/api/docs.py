"""The API page and its schema. Both are open, and load nothing from other hosts."""

from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html

from merge3d.options import Options

_HELLO = {"messages": [{"role": "user", "content": "Hello."}]}
_DOT = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ"
    "/pLvAAAAAElFTkSuQmCC"
)
_ASKED, _MERGED = "What colour is this?", {"merge3d": {"retention": 0.5}}
_CHAT = [{"type": "image_url", "image_url": {"url": _DOT}}, {"type": "text", "text": _ASKED}]
_INPUT = [{"type": "input_image", "image_url": _DOT}, {"type": "input_text", "text": _ASKED}]
_EXAMPLES: dict[str, dict[str, Any]] = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": _CHAT}], "max_tokens": 16}
    | _MERGED,
    "/v1/responses": {"input": [{"role": "user", "content": _INPUT}], "max_output_tokens": 16}
    | _MERGED,
    "/tokenize": _HELLO,
    "/detokenize": {"tokens": [40, 41]},
}
_FORM_EXAMPLES = {"question": "Describe this scene.", "max_tokens": 64}


async def page(request: Request) -> Response:
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title="Merge3D API",
        swagger_js_url="static/swagger-ui-bundle.js",
        swagger_css_url="static/swagger-ui.css",
        swagger_favicon_url="data:,",
        swagger_ui_parameters={"validatorUrl": None, "defaultModelsExpandDepth": -1},
    )


def schema(app: FastAPI) -> dict[str, Any]:
    """FastAPI's, with the key and with requests that run as they stand."""
    if app.openapi_schema:
        return app.openapi_schema
    made = FastAPI.openapi(app)
    made["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    made["security"] = [{"key": []}]
    for path, example in _EXAMPLES.items():
        made["paths"][path]["post"]["requestBody"]["content"]["application/json"]["example"] = (
            example
        )
    for name in ("AskForm", "StoreForm", "AppendForm"):
        fields = made["components"]["schemas"][name]["properties"]
        for field, facts in fields.items():
            if field in ("frames", "depths", "capture"):
                facts["items"] = {"type": "string", "format": "binary"}
            elif field == "cameras":
                fields[field] = {"type": "string", "format": "binary"}
                fields[field]["description"] = facts["description"]
            else:  # the page fills in a value of its own for any other field
                facts.pop("default", None)
                if facts.pop("items", None):  # a list is typed with commas, in one box
                    facts["type"] = "string"
                facts["examples"] = [_FORM_EXAMPLES.get(field, "")]
    for item in made["paths"].values():
        for parameter in (
            p for operation in item.values() for p in operation.get("parameters", ())
        ):
            if parameter["name"] in Options.model_fields:  # the operator's defaults hold
                parameter["schema"].pop("default", None)
    return made
