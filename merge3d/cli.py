"""The `merge3d` command."""

import sys
import time
import warnings
from argparse import SUPPRESS, ArgumentParser, Namespace
from importlib.util import find_spec
from pathlib import Path

from tqdm import tqdm

from merge3d.errors import InputError
from merge3d.options import METHODS, Options
from merge3d_client.address import DEFAULT_URL, no_server
from merge3d_client.once import Once
from merge3d_client.upload import Upload


def main() -> None:
    if sys.argv[1:2] == ["serve"]:
        return _serve(sys.argv[2:])
    args = _parser().parse_args()
    warnings.formatwarning = lambda message, *_: f"merge3d: {message}\n"  # type: ignore[assignment]
    try:
        args.run(args)
    except (InputError, OSError) as error:
        sys.exit(f"merge3d: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _parser() -> ArgumentParser:
    server = ArgumentParser(add_help=False)
    server.add_argument("--url", default=DEFAULT_URL, help="default: %(default)s")
    server.add_argument("--api-key", help="default: $MERGE3D_API_KEY")

    parser = ArgumentParser(prog="merge3d", description="Serve and ask 3D vision-language models.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("serve", help="start the server")

    ask = commands.add_parser("ask", parents=[server], help="ask a question about a scene")
    ask.set_defaults(run=_ask)
    ask.add_argument("paths", nargs="+", metavar="PATH", help="images, a folder or a video")
    ask.add_argument("-q", "--question", required=True)
    ask.add_argument("--max-tokens", type=int, default=512, help="default: %(default)s")
    ask.add_argument("--temperature", type=float, default=0, help="default: %(default)s")
    _add_options(ask, *Options.model_fields)

    compare = commands.add_parser("eval", parents=[server], help="compare methods on your data")
    compare.set_defaults(run=_evaluate)
    compare.add_argument("folder", type=Path, help="scenes, and questions.jsonl")
    compare.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    compare.add_argument("--retentions", nargs="+", type=float, default=[0.3, 0.1, 0.05])
    compare.add_argument("--frames", type=int, default=32, help="most images taken from a folder")
    compare.add_argument("--max-tokens", type=int, default=32, help="default: %(default)s")
    compare.add_argument("--out", default="merge3d-eval", help="writes OUT.csv and OUT.png")
    _add_options(compare, "encoder_retention", "fit", "seed", "frame_labels")
    return parser


def _add_options(parser: ArgumentParser, *names: str) -> None:
    for name in names:
        field = Options.model_fields[name]
        action = "store_true" if field.annotation is bool else "store"
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, action=action, default=SUPPRESS, help=field.description)


def _serve(argv: list[str]) -> None:
    if not find_spec("vllm"):
        sys.exit("merge3d: this install has no engine; add the `cpu` or `cuda` extra")
    from merge3d_server.serve import main as serve

    serve(argv)


def _evaluate(args: Namespace) -> None:
    import openai

    from merge3d_client import Client, evaluate

    try:
        evaluate.run(Client(args.url, args.api_key), args)
    except openai.APIConnectionError:
        raise no_server(args.url) from None
    except openai.APIError as error:
        raise OSError(error.body["message"] if isinstance(error.body, dict) else error) from None


def _ask(args: Namespace) -> None:
    options = Options.parse({k: v for k, v in vars(args).items() if k in Options.model_fields})
    form = {name: getattr(args, name) for name in ("question", "max_tokens", "temperature")}
    start, first = time.perf_counter(), None
    with tqdm(desc="Uploading", unit="B", unit_scale=True, delay=1, leave=False) as bar:

        def progress(sent: int, total: int) -> None:
            bar.total = total
            bar.update(sent - bar.n)

        answer = Once(
            args.url, args.api_key, Upload(args.paths, progress), **form, **options.given()
        )
        for piece in answer:
            bar.close()
            print(piece if first else piece.lstrip(), end="", flush=True)
            first = first or time.perf_counter()
    end, headers = time.perf_counter(), answer.headers
    cut = "; cut off at --max-tokens" if answer.finish_reason == "length" else ""
    print(flush=True)
    print(
        f"{headers['X-Frames']} frames, {headers['X-Visual-Tokens-Before']} -> "
        f"{headers['X-Visual-Tokens-After']} visual tokens; "
        f"first token {(first or end) - start:.2f} s, total {end - start:.2f} s{cut}",
        file=sys.stderr,
    )
