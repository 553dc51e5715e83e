"""Put tuned settings into a config.pbtxt, and leave the rest of its text as it is."""

import re
import shutil
from pathlib import Path

from modelport.content.text import encoding_of
from modelport.core.errors import SetupError
from modelport.formats import documents
from modelport.formats.config.config_file import ConfigFile
from modelport.tools.tune.trial import Choice

_NOT_CODE = re.compile(r""""(\\.|[^"\n])*"|'(\\.|[^'\n])*'|#.*""")


def find(path: Path, name: str) -> Path | None:
    """Return the model's config.pbtxt, if any. `path` is its folder, or its repository."""
    files = (path / name / "config.pbtxt", path / "config.pbtxt")
    return next((file for file in files if file.is_file()), None)


def lines(choice: Choice) -> str:
    batch = f"max_batch_size: {choice.batch}\n" if choice.batch else ""
    return f"{batch}instance_group {{ count: {choice.instances} }}\n"


def write(path: Path, choice: Choice) -> Path:
    """Returns where the former file is kept. Raises SetupError, and then has changed nothing."""
    text, data = documents.read_text(path), path.read_bytes()
    wanted = ConfigFile(path, documents.text_of(path)).parse()
    if len(wanted.instance_group) > 1:
        raise SetupError(f"{path} has several instance groups; set their counts yourself")
    (wanted.instance_group or [wanted.instance_group.add()])[0].count = choice.instances
    text = _set(
        text,
        (r"\binstance_group\b[^}]*?\bcount\s*:\s*(\w+)", str(choice.instances)),
        (r"\binstance_group\b[\s:\[]*[{<]()", f" count: {choice.instances} "),
        (r"()\Z", f"\ninstance_group {{ count: {choice.instances} }}\n"),
    )
    if choice.batch:
        wanted.max_batch_size = choice.batch
        text = _set(
            text,
            (r"\bmax_batch_size\s*:\s*(\w+)", str(choice.batch)),
            (r"()\Z", f"\nmax_batch_size: {choice.batch}\n"),
        )
    preferred = wanted.dynamic_batching.preferred_batch_size
    too_large = choice.batch and max(preferred, default=0) > choice.batch
    if too_large or ConfigFile(path, re.sub("[\udc80-\udcff]", "\ufffd", text)).parse() != wanted:
        raise SetupError(f"{path} needs other changes beside these; edit it yourself")
    encoding = encoding_of(data)
    ending = "\r\n" if "\r\n" in data.decode(encoding, "replace") else "\n"
    kept = next(p for n in range(1, 10**6) if not (p := Path(f"{path}.{n}.bak")).exists())
    real = path.resolve()
    new = real.with_name(f".{real.name}.new")
    try:
        shutil.copy2(path, kept)
        new.write_bytes(text.replace("\n", ending).encode(encoding, "surrogateescape"))
        shutil.copymode(real, new)
        new.replace(real)
    except OSError as error:
        new.unlink(missing_ok=True)
        raise SetupError(f"{path} cannot be written: {error.strerror}") from None
    return kept


def _set(text: str, *edits: tuple[str, str]) -> str:
    """Replace the group of the first pattern that is found outside comments and strings."""
    code = _NOT_CODE.sub(lambda match: " " * len(match[0]), text)
    first, new = next((m, new) for pattern, new in edits if (m := re.search(pattern, code)))
    return text[: first.start(1)] + new + text[first.end(1) :]
