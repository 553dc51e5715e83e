"""`modelport completion`."""

import argparse
from collections.abc import Callable, Iterator

_EXAMPLES = """\
examples:
  source <(modelport completion bash)
  modelport completion zsh > ~/.zfunc/_modelport
  modelport completion fish > ~/.config/fish/completions/modelport.fish"""


def add_command(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "completion",
        help="print a shell's completion script",
        description="Print a script that completes modelport's commands and flags.",
        epilog=_EXAMPLES,
    )
    parser.set_defaults(run=_run, paths=[])
    parser.add_argument("shell", choices=("bash", "zsh", "fish"))


def parsers(top: argparse.ArgumentParser) -> Iterator[argparse.ArgumentParser]:
    """It, and those of all its commands."""
    yield top
    for action in top._actions:
        if isinstance(action, argparse._SubParsersAction):
            for parser in action.choices.values():
                yield from parsers(parser)


def _run(given: argparse.Namespace) -> int:
    import shtab

    for parser in parsers(given.parser):
        for action in parser._actions:
            if action.metavar in ("PATH", "FILE", "DIR", "INPUT", "SCRIPT"):
                action.complete = shtab.FILE  # type: ignore[attr-defined]
    print(shtab.complete(given.parser, given.shell))
    return 0
