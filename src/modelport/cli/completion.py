"""`modelport completion`: print a shell's completion script."""

import argparse
from collections.abc import Iterator

HELP = "print a shell's completion script"
DESCRIPTION = "Print a script that completes modelport's commands and flags."
EXAMPLES = """\
examples:
  source <(modelport completion bash)
  modelport completion zsh > ~/.zfunc/_modelport
  modelport completion fish > ~/.config/fish/completions/modelport.fish"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh", "fish"))


def parsers(top: argparse.ArgumentParser) -> Iterator[argparse.ArgumentParser]:
    """Yield a parser, and those of all its commands."""
    yield top
    for action in top._actions:
        if isinstance(action, argparse._SubParsersAction):
            for parser in action.choices.values():
                yield from parsers(parser)


def run(args: argparse.Namespace) -> int:
    import shtab

    for parser in parsers(args.parser):
        for action in parser._actions:
            if action.metavar in ("PATH", "FILE", "DIR", "INPUT", "SCRIPT"):
                action.complete = shtab.FILE  # type: ignore[attr-defined]
    print(shtab.complete(args.parser, args.shell))
    return 0
