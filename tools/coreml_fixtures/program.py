"""Build ML Programs with the MIL builder and save them as .mlpackage, .mlmodelc or .mlmodelc.zip.

No graph pass runs, so the saved ops are the ones that were written. The same input always gives the same bytes.
"""

import hashlib
import json
import tempfile
import uuid
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import coremltools as ct
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.backend.mil.load import load as export
from coremltools.converters.mil.mil import Function, Program, Var, types
from numpy.typing import NDArray

from .mil_text import program_text

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]

PACKAGE = ".mlpackage"
COMPILED = ".mlmodelc"
ZIPPED = ".mlmodelc.zip"


@dataclass(frozen=True)
class Graph:
    """One function: its placeholders, and a body that maps the input variables to named outputs."""

    inputs: Mapping[str, Any]
    body: Callable[[Mapping[str, Var]], Mapping[str, Var]]
    enumerated: Mapping[str, Sequence[Shape]] = field(default_factory=dict)


@dataclass(frozen=True)
class Model:
    """An exported program: the Model protobuf and the bytes of weight.bin."""

    spec: Any
    weights: bytes


def tensor(shape: Sequence[Any], dtype: str = "fp16") -> Any:
    """A tensor placeholder."""
    return mb.placeholder(shape=tuple(shape), dtype=types.string_to_builtin(dtype))


def state(shape: Shape) -> Any:
    """An fp16 state placeholder."""
    return mb.state_tensor_placeholder(shape=shape, dtype=types.fp16)


def build(graphs: Mapping[str, Graph], target: Any = ct.target.iOS18) -> Model:
    """Export the graphs as one program whose default function is the first."""
    mb.name_count.clear()
    program = Program()
    for name, graph in graphs.items():
        with Function(dict(graph.inputs), opset_version=target) as function:
            outputs = graph.body(function.inputs)
            for output_name, variable in outputs.items():
                variable.name = output_name
            function.set_outputs(list(outputs.values()))
        function.set_input_types(tuple(ct.TensorType(key, ct.EnumeratedShapes(list(s))) for key, s in graph.enumerated.items()))
        _share_blobs(function)
        program.add_function(name, function)
    program.default_function_name = next(iter(graphs))
    program.export_as_multifunction = list(graphs) != ["main"]
    with tempfile.TemporaryDirectory() as folder:
        spec = export(program, folder, specification_version=int(target))
        blobs = Path(folder, "weight.bin")
        weights = blobs.read_bytes() if blobs.exists() else b""
    for exported in spec.mlProgram.functions.values():
        _merge_constants(exported.block_specializations[exported.opset])
    return Model(spec, weights)


def _share_blobs(function: Function) -> None:
    """Name constants by content, so that equal weights of all functions are stored once."""
    for op in function.operations:
        output = op.outputs[0]
        if op.op_type == "const" and types.is_tensor(output.sym_type):
            kind = f"{types.builtin_to_string(output.dtype)}{output.shape}"
            op.weight_id = kind + hashlib.sha256(output.val.tobytes()).hexdigest()


def _merge_constants(block: Any) -> None:
    """Keep one of each set of equal `const` ops, which would otherwise be most of the file."""
    first: dict[bytes, str] = {}
    alias: dict[str, str] = {}
    duplicates = []
    for index, op in enumerate(block.operations):
        if op.type == "const":
            name = op.outputs[0].name
            alias[name] = first.setdefault(op.attributes["val"].SerializeToString(deterministic=True), name)
            if alias[name] != name:
                duplicates.append(index)
        for argument in op.inputs.values():
            for binding in argument.arguments:
                if binding.name in alias:
                    binding.name = alias[binding.name]
    for index in reversed(duplicates):
        del block.operations[index]


def save(model: Model, folder: Path, stem: str, container: str) -> None:
    """Write the model as `folder/stem` with the container's extension."""
    files = _package_files(model) if container == PACKAGE else _compiled_files(model)
    path = folder / (stem + container)
    if container == ZIPPED:
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in files.items():
                entry = zipfile.ZipInfo(f"{stem}{COMPILED}/{name}")
                entry.external_attr = 0o100644 << 16
                archive.writestr(entry, data, zipfile.ZIP_DEFLATED, 9)
        return
    for name, data in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(data)


def _compiled_files(model: Model) -> dict[str, bytes]:
    files = {"model.mil": program_text(model.spec).encode()}
    if model.weights:
        files["weights/weight.bin"] = model.weights
    return files


def _package_files(model: Model) -> dict[str, bytes]:
    def identifier(name: str) -> str:
        return str(uuid.uuid5(uuid.NAMESPACE_URL, name)).upper()

    author = "com.apple.CoreML"
    items = {"model.mlmodel": "CoreML Model Specification"}
    files = {f"Data/{author}/model.mlmodel": model.spec.SerializeToString(deterministic=True)}
    if model.weights:
        items["weights"] = "CoreML Model Weights"
        files[f"Data/{author}/weights/weight.bin"] = model.weights
    manifest = {
        "fileFormatVersion": "1.0.0",
        "itemInfoEntries": {
            identifier(name): {"author": author, "description": description, "name": name, "path": f"{author}/{name}"}
            for name, description in items.items()
        },
        "rootModelIdentifier": identifier("model.mlmodel"),
    }
    return files | {"Manifest.json": (json.dumps(manifest, indent=4) + "\n").encode()}
