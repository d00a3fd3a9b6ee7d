"""The `merge3d` command."""

import sys
import warnings
from argparse import SUPPRESS, ArgumentParser, Namespace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from merge3d.capture.formats.reading import CaptureOptions
from merge3d.errors import CheckpointError, InputError
from merge3d.options import METHODS, TUNED, Options
from merge3d_cli import scenes, terminal
from merge3d_client.address import DEFAULT_URL, server_url

DEFAULT = "default: %(default)s"


def main() -> None:
    if sys.argv[1:2] == ["serve"]:
        return _serve(sys.argv[2:])
    args = _parser().parse_args()
    warnings.formatwarning = _format_warning
    try:
        args.run(args)
    except (InputError, CheckpointError, OSError) as error:
        sys.exit(terminal.plain(f"merge3d: {error}"))
    except KeyboardInterrupt:
        sys.exit(130)


def _format_warning(message: Any, *where: Any, **more: Any) -> str:
    return terminal.plain(f"merge3d: {message}\n")


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="merge3d", description="Serve and ask 3D vision-language models.")
    parser.add_argument("--version", action="version", version=f"merge3d {version('merge3d')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("serve", help="start the server")
    paths: dict[str, Any] = {"nargs": "+", "metavar": "PATH"}

    ask = _command(commands, "ask", terminal.ask, "ask about a scene", json=True)
    ask.add_argument("paths", **paths, help="images, a video, a capture or scene:NAME")
    ask.add_argument("-q", "--question", help="with none, a conversation in the terminal")
    ask.add_argument("--max-tokens", type=int, default=512, help=DEFAULT)
    ask.add_argument("--temperature", type=float, default=0, help=DEFAULT)
    _add_options(ask, *Options.model_fields, *CaptureOptions.model_fields)

    named = commands.add_parser("scenes", help="keep scenes on the server by name")
    actions = named.add_subparsers(required=True, metavar="ACTION")
    add = _command(actions, "add", scenes.add, "store a scene, or add its new frames")
    add.add_argument("paths", **paths, help="images, a video, or a capture: a folder, zip or bag")
    add.add_argument("--name", required=True)
    add.add_argument("--no-wait", action="store_true", help="return before it has been indexed")
    _add_options(add, *CaptureOptions.model_fields)
    _command(actions, "list", scenes.listing, "list the named scenes", json=True)
    show = _command(actions, "show", scenes.show, "list a scene's keyframes", json=True)
    show.add_argument("name")
    _add_options(show, "keyframes", "focus")
    search = _command(actions, "search", scenes.search, "find frames by a text", json=True)
    search.add_argument("name")
    search.add_argument("text")
    search.add_argument("--limit", type=int, default=10, help=DEFAULT)
    objects = _command(actions, "objects", scenes.objects, "find or list things", json=True)
    objects.add_argument("name")
    objects.add_argument("text", nargs="?", help="with none, an inventory")
    distance = _command(actions, "distance", scenes.distance, "between two things", json=True)
    distance.add_argument("name")
    distance.add_argument("a", help="a text, or an object's id")
    distance.add_argument("b")
    export = _command(actions, "export", scenes.export, "write a zip that `add` stores again")
    export.add_argument("name")
    export.add_argument("file", type=Path)
    cameras = _command(actions, "cameras", scenes.cameras, "give its frames new cameras")
    cameras.add_argument("name")
    cameras.add_argument("file", type=Path, help="a cameras.json, with the keys that change")
    remove = _command(actions, "remove", scenes.remove, "remove some of its frames")
    remove.add_argument("name")
    remove.add_argument("indices", nargs="+", type=int, metavar="INDEX")
    _command(actions, "delete", scenes.delete, "delete a scene").add_argument("name")

    compare = _command(commands, "eval", _evaluate, "compare methods on your data")
    compare.add_argument("folder", type=Path, help="scenes, and questions.jsonl")
    compare.add_argument("--methods", nargs="+", choices=[*METHODS, TUNED], help="default: all")
    compare.add_argument("--retentions", nargs="+", type=float, default=[0.3, 0.1, 0.05])
    compare.add_argument("--frames", type=int, help="as --keyframes, up to what the server allows")
    compare.add_argument("--margin", type=float, default=5, help=f"points of loss; {DEFAULT}")
    compare.add_argument("--max-tokens", type=int, default=32, help=DEFAULT)
    compare.add_argument("--out", default="merge3d-eval", help="writes OUT.csv, .jsonl and .png")
    compare.add_argument("--instruction", default="", help="text that follows every question")
    compare.add_argument("--cold-scenes", type=int, default=3, help=f"timed cold too; {DEFAULT}")
    compare.add_argument("--fresh", action="store_true", help="reuse no answer from OUT.jsonl")
    _add_options(compare, "encoder_retention", "fit", "seed", "frame_labels")
    _add_options(compare, "keyframes", "focus", "show", "measure")

    tune = commands.add_parser("tune", help="train a merger on your own frames")
    tune.set_defaults(run=_tune)
    tune.add_argument("folder", type=Path, help="images, or folders, captures and videos")
    tune.add_argument("--out", type=Path, required=True, metavar="FILE")
    tune.add_argument("--model", help="default: as for `merge3d serve`")
    tune.add_argument("--minutes", type=float, default=10, help=DEFAULT)
    tune.add_argument("--frames", type=int, help="in a scene; default: 4 on a CPU, 16 on a GPU")
    tune.add_argument("--geometry", choices=("dinov2", "vggt"), help="as for `merge3d serve`")
    tune.add_argument("--geometry-model", help="as for `merge3d serve`")
    return parser


def _command(group: Any, name: str, run: Any, summary: str, json: bool = False) -> ArgumentParser:
    """One that calls a server."""
    parser = group.add_parser(name, help=summary)
    parser.set_defaults(run=run)
    parser.add_argument(
        "--url", default=server_url(), help=f"default: $MERGE3D_URL or {DEFAULT_URL}"
    )
    parser.add_argument("--api-key", help="default: $MERGE3D_API_KEY")
    if json:
        parser.add_argument("--json", action="store_true", help="print JSON, for scripts")
    return parser


def _add_options(parser: ArgumentParser, *names: str) -> None:
    for name in names:
        field = (Options.model_fields | CaptureOptions.model_fields)[name]
        action = "store_true" if field.annotation is bool else "store"
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, action=action, default=SUPPRESS, help=field.description)


def _serve(argv: list[str]) -> None:
    if not find_spec("vllm"):
        sys.exit("merge3d: this install has no engine; add the `cpu` or `cuda` extra")
    from merge3d_server.serve import main as serve

    serve(argv)


def _tune(args: Namespace) -> None:
    if not find_spec("av") or not find_spec("torch"):
        sys.exit("merge3d: this install cannot run a model; add the `library` extra")
    from merge3d.tune.command import tune

    tune(args)


def _evaluate(args: Namespace) -> None:
    from merge3d_client.evaluation.run import run

    with terminal.connect(args) as client:
        run(client, args)
