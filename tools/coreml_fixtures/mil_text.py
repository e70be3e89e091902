"""Print a Model protobuf as model.mil, in the version 1.3 syntax of Apple's compiler (which runs only on macOS)."""

import json
import math
import re
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from coremltools.proto import MIL_pb2

OPSETS = {"CoreML6": "ios16", "CoreML7": "ios17", "CoreML8": "ios18"}
STORED_AS_BYTES = {"fp16": "<f2", "int8": "i1", "uint8": "u1", "uint32": "<u4"}
SHAPES = "dict<string, tensor<int32, [?]>>"


def program_text(spec: Any) -> str:
    """The whole of model.mil."""
    described = {function.name: function for function in spec.description.functions} or {"main": spec.description}
    lines = ["program(1.3)", '[buildInfo = dict<string, string>({{"generator", "coreml_fixtures"}, {"syntax", "1.3"}})]', "{"]
    for name, function in sorted(spec.mlProgram.functions.items()):
        block = function.block_specializations[function.opset]
        parameters = _declarations(sorted(function.inputs, key=lambda parameter: parameter.name))
        lines.append(f"    func {name}<{OPSETS[function.opset]}>({parameters}){_flexible_shapes(described[name].input)} {{")
        lines += [f"            {_statement(op)}" for op in block.operations]
        lines.append(f"        }} -> ({', '.join(block.outputs)});")
    return "\n".join([*lines, "}"])


def _flexible_shapes(features: Iterable[Any]) -> str:
    for feature in features:
        array = feature.type.multiArrayType
        if array.enumeratedShapes.shapes:
            default, *choices = (f'{{{{"{feature.name}", {list(s.shape)}}}}}' for s in (array, *array.enumeratedShapes.shapes))
            keyed = ", ".join(f'{{"{zlib.crc32(choice.encode()):08x}", {choice}}}' for choice in choices)
            kind = f"tuple<tuple<string, {SHAPES}>, tuple<string, dict<string, {SHAPES}>>>"
            return f' [FlexibleShapeInformation = {kind}((("DefaultShapes", {default}), ("EnumeratedShapes", {{{keyed}}})))]'
    return ""


def _statement(op: Any) -> str:
    results = f"{_declarations(op.outputs)} = " if op.outputs else ""
    arguments = _assignments({name: _argument(argument) for name, argument in op.inputs.items()})
    attributes = _assignments({name: _literal(value) for name, value in op.attributes.items()})
    return f"{results}{op.type}({arguments})[{attributes}];"


def _declarations(variables: Iterable[Any]) -> str:
    return ", ".join(f"{_type(variable.type)} {variable.name}" for variable in variables)


def _assignments(values: Mapping[str, str]) -> str:
    return ", ".join(f"{name} = {text}" for name, text in sorted(values.items()))


def _argument(argument: Any) -> str:
    bound = [binding.name or _literal(binding.value) for binding in argument.arguments]
    return bound[0] if len(bound) == 1 else f"({', '.join(bound)})"


def _dtype(tensor_type: Any) -> str:
    return MIL_pb2.DataType.Name(tensor_type.dataType).lower().replace("float", "fp")


def _type(value_type: Any) -> str:
    if value_type.HasField("stateType"):
        return f"state<{_type(value_type.stateType.wrappedType)}>"
    tensor = value_type.tensorType
    sizes = [str(size.constant.size) if size.HasField("constant") else "?" for size in tensor.dimensions]
    return f"tensor<{_dtype(tensor)}, [{', '.join(sizes)}]>" if sizes else _dtype(tensor)


def _literal(value: Any) -> str:
    if value.HasField("blobFileValue"):
        blob = value.blobFileValue
        return f'{_type(value.type)}(BLOBFILE(path = string("{blob.fileName}"), offset = uint64({blob.offset})))'
    stored = value.immediateValue.tensor
    tensor = value.type.tensorType
    kind = stored.WhichOneof("value")
    items = getattr(stored, kind).values
    flat = np.frombuffer(items, STORED_AS_BYTES[_dtype(tensor)]) if kind == "bytes" else np.array(list(items))
    return f"{_type(value.type)}({_nested(flat.reshape([size.constant.size for size in tensor.dimensions]).tolist())})"


def _nested(item: Any) -> str:
    if isinstance(item, list):
        return f"[{', '.join(map(_nested, item))}]"
    if isinstance(item, float):
        return re.sub(r"\.?0*p", "p", item.hex()) if math.isfinite(item) else str(item)
    return json.dumps(item)
