"""Reading and writing plain data as YAML or JSON, within limits."""

from __future__ import annotations

import contextlib
import functools
import io
import json
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.nodes import MappingNode, ScalarNode, SequenceNode

from marlspec.problems import SpecError, refusal

MAX_BYTES = 2**21
MAX_NESTING = 32
MAX_VALUES = 500_000  # with every YAML alias written out

_TEXT = re.compile(r"""(?<![^\s\[{,:])(?:"[^"\n]*"|'[^'\n]*')|(?<!\S)#.*""")  # quoted, or a comment
_BETWEEN_VALUES = re.compile(r",(?!\s*[\]}])|(?<!\S)-\s|:\s")
_VERSION = re.compile(r"^%YAML[ \t]+(?!1\.[12](?!\S))(\S+)", re.MULTILINE)

Place = Callable[[Sequence[Any]], tuple[str, int] | None]


def bad_file(message: str, hint: str, location: tuple[str, int] | None = None) -> SpecError:
    return refusal(message, hint, code="bad_file", location=location)


def _yaml() -> YAML:
    """YAML 1.2, in which `no` is text and `1e-3` a number. Safe mode builds plain data only."""
    yaml = YAML(typ="safe", pure=True)
    yaml.width, yaml.sort_base_mapping_type_on_output = 100, False  # type: ignore[assignment]
    yaml.max_depth = MAX_NESTING
    return yaml


def _is_json(path: Path) -> bool:
    if path.suffix.lower() not in (".yaml", ".yml", ".json"):
        raise bad_file(f"cannot tell the format of {path}", "name it .yaml, .yml or .json")
    return path.suffix.lower() == ".json"


def read_file(path: Path) -> tuple[Any, Place]:
    """The data, and a function that gives the line of a path into it."""
    is_json = _is_json(path)
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise bad_file(f"{path} is past the limit of {MAX_BYTES:,} bytes", "use fewer bounds")
    try:
        text = content.decode("utf-8-sig")
        yaml = _yaml()
        root = None if is_json else _compose(yaml, text)
        if is_json and text.strip():
            data = json.loads(text, object_pairs_hook=_unique)
        else:
            data = None if root is None else yaml.constructor.construct_document(root)
    except SpecError as error:
        raise bad_file(f"{path}: {error.problems[0].message}", error.problems[0].hint) from None
    except UnicodeDecodeError:
        raise bad_file(f"{path} is not UTF-8 text", "save it with the encoding UTF-8") from None
    except (RecursionError, MaxDepthExceededError):
        raise bad_file(f"{path} nests deeper than {MAX_NESTING}", "flatten it") from None
    except (YAMLError, ValueError, TypeError) as error:
        mark = getattr(error, "problem_mark", None)
        line = mark.line + 1 if mark else getattr(error, "lineno", None)
        cause = getattr(error, "problem", None) or str(error)
        hint = "fix the syntax; indent with spaces, use straight quotes, and give each key once"
        if "\N{NO-BREAK SPACE}".encode() in content:  # it looks like a space, and is none to YAML
            hint = f"the file holds no-break spaces, so replace them with plain ones; or {hint}"
        raise bad_file(
            f"cannot read {path}: {cause[:300]}", hint, line and (str(path), line)
        ) from None
    if data is None:
        raise bad_file(f"{path} is empty", "start it with the keys format, envs and groups")

    @functools.cache
    def nodes() -> Any:
        with contextlib.suppress(YAMLError, RecursionError, SpecError):  # JSON reads as YAML too
            return _compose(_yaml(), text.replace("\t", " ")) if is_json else root

    return data, lambda keys: ((line := _line_of(nodes(), keys)) and (str(path), line)) or None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise bad_file(f"found duplicate key {key!r}", "give each key once")
    return dict(pairs)


def _compose(yaml: YAML, text: str) -> Any:
    """The tree of YAML nodes, or None if there is none."""
    if version := _VERSION.search(text):
        message = f"the YAML version {version[1][:20]} is not known"
        raise bad_file(message, "write %YAML 1.2, or remove that line")
    # Parsing takes half a minute at the limit, so count the separators first.
    if len(_BETWEEN_VALUES.findall(_TEXT.sub("text", text))) > MAX_VALUES:
        raise _too_many_values()
    if (root := yaml.compose(text)) is None:
        return None

    def children(node: Any) -> Sequence[Any]:
        if isinstance(node, MappingNode):
            return [part for pair in node.value for part in pair]
        return () if isinstance(node, ScalarNode) else node.value

    check_extent(root, children)
    return root


def _too_many_values() -> SpecError:
    return bad_file(f"it holds more than {MAX_VALUES:,} values", "use fewer bounds")


def check_extent(root: Any, children: Callable[[Any], Sequence[Any]]) -> None:
    """Refuse a tree that is too deep or too large, or that contains itself."""
    level, count = [root], 0
    for _ in range(MAX_NESTING):
        below: list[Any] = []
        for node in level:
            below += children(node)
            if count + len(below) > MAX_VALUES:
                raise _too_many_values()
        if not below:
            return
        level, count = below, count + len(below)
    raise bad_file(f"it nests deeper than {MAX_NESTING}", "flatten it")


def _line_of(node: Any, keys: Sequence[Any]) -> int | None:
    """The line of the deepest of `keys` that is in the file."""
    line = None
    for key in keys:
        if isinstance(node, SequenceNode) and str(key) in map(str, range(len(node.value))):
            node = node.value[int(key)]
            line = node.start_mark.line + 1
            continue
        pairs = node.value if isinstance(node, MappingNode) else ()
        found = next((pair for pair in pairs if pair[0].value == str(key)), None)
        if found is None:
            break
        line, node = found[0].start_mark.line + 1, found[1]
    return line


def write_file(path: Path, data: Any) -> None:
    if _is_json(path):
        text = json.dumps(data, indent=2, ensure_ascii=False, allow_nan=False) + "\n"
    else:
        _yaml().dump(data, stream := io.StringIO())
        text = stream.getvalue()
    if len(content := text.encode()) > MAX_BYTES:
        message = f"the file would be past the limit of {MAX_BYTES:,} bytes"
        raise bad_file(message, "use bounds that broadcast, rather than one for each element")
    replace_file(path, content)


def require_own_kind(path: Path, kind: str, read: Callable[[Path], object]) -> None:
    """Refuse to write over a file unless it is empty, or `read` takes it."""
    if not (path.is_file() and path.stat().st_size):
        return
    try:
        read(path)
    except SpecError:
        message = f"{path} exists, and does not open as a {kind}, so it is left as it is"
        raise bad_file(message, "name another file, or delete that one first") from None


def replace_file(path: Path, content: bytes) -> None:
    """If writing fails, the old file stays whole."""
    path = path.resolve()
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(content)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
