"""The file that `record` writes: NumPy's npz, with arrays of numbers and one of JSON text."""

from __future__ import annotations

import io
import json
import zipfile
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from marlspec.compare.from_seeds import StoredFrame
from marlspec.envs.episodes import Values
from marlspec.harness.states.transitions import NONE, Transitions, widened
from marlspec.layout.axes import signature
from marlspec.layout.files import replace_file
from marlspec.layout.leaves import Leaf
from marlspec.problems import Key, SpecError, describe, dotted, refusal

FORMAT = 2  # format 1 lacks `limits`, and holds large integers rounded to float64
FEWEST = 4  # steps that are kept, however large they are
MAX_BYTES = 2**28  # unpacked
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    AttributeError,  # a member that is no array
    EOFError,
    ValueError,
    LookupError,
    RuntimeError,
    TypeError,
)
_DAMAGE_HINT = "restore it from git, or delete it and record it again; git must treat it as binary"

Form = tuple[Key, str, tuple[int, ...]]  # one env's entry: its key, dtype and shape


class Limits(BaseModel):
    """`actions` has each action's lower bounds, element by element, and then its upper bounds."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    horizon: int | None
    actions: list[tuple[Key, list[float]]]


@dataclass(frozen=True)
class Recording:
    """What a recording file holds, for an env with these outputs and actions.

    Attributes:
        facts: The names of the facts that held.
        frames: The frames of seeded plays at these `sizes`, for an env with this `batch` size.
        state: For a `FunctionalEnv`, the form of the states in its `steps` and `starts`.
    """

    outputs: list[Form]
    actions: list[Form]
    seed: int
    sizes: dict[str, Any]
    batch: tuple[int, ...]
    facts: list[str] = field(default_factory=list)
    frames: list[StoredFrame] = field(default_factory=list)
    state: list[Form] = field(default_factory=list)
    steps: Transitions | None = None
    starts: Transitions | None = None
    limits: Limits | None = None


def forms_of(leaves: Iterable[Leaf]) -> list[Form]:
    return [(x.key, str(x.dtype).removeprefix("torch."), tuple(x.under(()).shape)) for x in leaves]


def first_unlike(theirs: list[Form], ours: list[Form]) -> str:
    """The first difference, as "pos is int64[3], and the env's is missing". Empty if none."""
    sides = [{key: signature(dtype, shape) for key, dtype, shape in x} for x in (theirs, ours)]
    for key in sides[0] | sides[1]:
        other, own = (side.get(key, "missing") for side in sides)
        if other != own:
            return f"{dotted(key)} is {other}, and the env's is {own}"
    return ""


class _Header(BaseModel):
    """`arrays` has the table and the key of the file's arrays "0", "1" and so on."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    format: int
    outputs: list[Form]
    actions: list[Form]
    facts: list[str]
    seed: int
    sizes: dict[str, int | tuple[int, ...]]
    batch: tuple[int, ...]
    state: list[Form]
    arrays: list[tuple[str, Key]]
    limits: Limits | None = None


Tables = dict[str, Values]


def packed(recording: Recording) -> bytes:
    frames = recording.frames
    tables: Tables = {
        "moments": {  # the file's name for the frames, as "salt" is for their subseeds
            ("salt",): torch.tensor([stored.subseed for stored in frames], dtype=torch.long),
            ("is_step",): torch.tensor([x.actions is not None for x in frames], dtype=torch.bool),
        },
        **_ragged("outputs", [stored.outputs for stored in frames]),
        **_ragged("actions", [stored.actions or {} for stored in frames]),
    }
    dtypes = {key: dtype for key, dtype, _ in recording.outputs}
    for name, transitions in (("steps", recording.steps), ("starts", recording.starts)):
        if transitions is not None:
            tables[name] = {("age",): transitions.age, ("next",): _to_next(transitions.successor)}
            tables[f"{name}.state"] = transitions.state
            tables[f"{name}.actions"] = transitions.actions or {}
            tables[f"{name}.outputs"] = {
                k: v.to(_dtype(dtypes[k])) for k, v in transitions.theirs.items()
            }
    names = [(table, key) for table, values in tables.items() for key in values]
    fields = {x: getattr(recording, x) for x in _Header.model_fields.keys() - {"format", "arrays"}}
    header = _Header(format=FORMAT, arrays=names, **fields).model_dump_json().encode()
    arrays: dict[str, Any] = {
        str(i): _array(tables[table][key]) for i, (table, key) in enumerate(names)
    }
    np.savez_compressed(file := io.BytesIO(), header=np.frombuffer(header, np.uint8), **arrays)
    return file.getvalue()


def fitted(of_count: Callable[[int], Recording], count: int, limit: int) -> Recording:
    """`of_count(n)` for a large n up to `count` that packs into `limit` bytes, or for FEWEST."""
    while (size := len(packed(recording := of_count(count)))) > limit and count > FEWEST:
        count = max(int(0.97 * count * limit / size), FEWEST)  # a little under, so as to end soon
    return recording


def write(recording: Recording, path: Path) -> None:
    replace_file(path, packed(recording))


def _to_next(successor: Tensor) -> Tensor:
    """The distance in rows to each successor, or 0. That compresses better than row numbers."""
    return (successor - torch.arange(len(successor))).masked_fill(successor == NONE, 0)


def _array(value: Tensor) -> np.ndarray:
    """The array to store, with rows last so that it compresses well. NumPy has no bfloat16."""
    value = value.float() if value.dtype is torch.bfloat16 else value
    return value.movedim(0, -1).contiguous().numpy()


def _ragged(name: str, rows: Sequence[Values]) -> Tables:
    """Tables for entries that some rows lack, or whose shapes vary: values, rows and shapes."""
    tables: Tables = {name: {}, f"{name}.rows": {}, f"{name}.shapes": {}}
    for key in dict.fromkeys(key for row in rows for key in row):
        held = [row[key] for row in rows if key in row]
        tables[name][key] = torch.cat([value.flatten() for value in held])
        tables[f"{name}.rows"][key] = torch.tensor([key in row for row in rows])
        tables[f"{name}.shapes"][key] = torch.tensor(
            [list(x.shape) for x in held], dtype=torch.long
        )
    return tables


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"there is no dtype {name!r}")
    return dtype


def read(path: Path) -> Recording:
    """Read a recording. No code in the file is run."""
    if not path.is_file():
        raise _refusal(path, "does not exist", f"write it with: marlspec record TARGET {path}")
    with path.open("rb") as file:
        if file.read(40).startswith(b"version https://git-lfs"):
            raise _refusal(path, "is only a pointer of Git LFS", "fetch it with: git lfs pull")
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > MAX_BYTES:
            raise _refusal(
                path, f"unpacks to over {MAX_BYTES:,} bytes", "delete it, and record it again"
            )
        with np.load(path, allow_pickle=False) as arrays:
            return _unpacked(path, arrays)
    except SpecError:
        raise
    except (*_DAMAGE, OSError, MemoryError) as error:
        if isinstance(error, PermissionError):
            raise
        raise _refusal(
            path, f"is damaged, or is no recording ({describe(error)})", _DAMAGE_HINT
        ) from None


def _refusal(path: Path, what: str, hint: str) -> SpecError:
    return refusal(f"the file {path} {what}", hint, code="bad_file")


def _unpacked(path: Path, arrays: Any) -> Recording:
    data = json.loads(arrays["header"].tobytes())
    if data["format"] not in range(1, FORMAT + 1):
        hint = f"this release reads formats up to {FORMAT}; for a later one, upgrade marlspec"
        raise _refusal(path, f"has format {data['format']!r:.20}", hint)
    header = _Header.model_validate(data)
    tables: Tables = {}
    for i, (table, key) in enumerate(header.arrays):
        array = arrays[str(i)]
        value = torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))
        tables.setdefault(table, {})[key] = value.movedim(-1, 0).contiguous()
    subseeds, steps = (tables["moments"][name,].tolist() for name in ("salt", "is_step"))
    outputs = _rows(tables, "outputs", len(subseeds), header.outputs)
    actions = _rows(tables, "actions", len(subseeds), header.actions)
    frames = [
        StoredFrame(subseed, acted if is_step else None, shown)
        for subseed, is_step, acted, shown in zip(subseeds, steps, actions, outputs, strict=True)
    ]
    fields = {x: getattr(header, x) for x in _Header.model_fields.keys() - {"format", "arrays"}}
    transitions: Any = {
        name: _transitions(tables, name, header) for name in ("steps", "starts") if header.state
    }
    if not (frames or transitions):
        raise ValueError("it holds no play")
    return Recording(frames=frames, **fields, **transitions)


def _rows(tables: Tables, name: str, count: int, forms: list[Form]) -> list[Values]:
    rows: list[Values] = [{} for _ in range(count)]
    dtypes = {key: _dtype(dtype) for key, dtype, _ in forms}
    for key, values in tables.get(name, {}).items():
        values = (
            values.bfloat16()
            if (dtypes[key], values.dtype) == (torch.bfloat16, torch.float32)
            else values
        )
        shapes = [torch.Size(shape) for shape in tables[f"{name}.shapes"][key].tolist()]
        parts = values.split([shape.numel() for shape in shapes])
        places = tables[f"{name}.rows"][key].nonzero().flatten().tolist()
        for row, part, shape in zip(places, parts, shapes, strict=True):
            rows[row][key] = part.view(shape)
    return rows


def _transitions(tables: Tables, name: str, header: _Header) -> Transitions:
    age, to_next = tables[name]["age",].long(), tables[name]["next",].long()
    successor = (torch.arange(len(age)) + to_next).masked_fill(to_next == 0, NONE)
    if not len(age) or (to_next < 0).any() or (successor >= len(age)).any():
        raise ValueError("its steps do not follow one another")

    def table(part: str, forms: list[Form]) -> Values:
        held = tables.get(f"{name}.{part}", {})
        return {k: held[k].to(_dtype(dtype)).view(len(age), *shape) for k, dtype, shape in forms}

    shown = tables.get(f"{name}.outputs", {})
    widen = Tensor.double if header.format == 1 else widened
    outputs = {key: widen(value) for key, value in shown.items()}
    actions = table("actions", header.actions) if name == "steps" else None
    if any(len(value) != len(age) for value in outputs.values()):
        raise ValueError("its tables differ in length")
    return Transitions(table("state", header.state), actions, age, outputs, successor)
