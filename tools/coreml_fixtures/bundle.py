"""Write one bundle folder: the parts, meta.yaml, the tokenizer and config.json."""

import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .checkpoint import Checkpoint
from .parts import chunk_graph, embeddings_graph, head_graph
from .program import COMPILED, Graph, build, save
from .recipes import CONTEXT, Recipe
from .reference import expected_values


def write_bundle(recipe: Recipe, tiny: Path, folder: Path) -> None:
    """Replace `folder` with the recipe's bundle."""
    model = Checkpoint(tiny / recipe.model)
    if folder.exists():
        shutil.rmtree(folder)
    folder.mkdir()
    if recipe.bits:
        model.palettize(*recipe.bits)
        (folder / "expected.json").write_text(json.dumps(expected_values(model)) + "\n")
    for stem, graphs in _parts(model, recipe):
        save(build(graphs), folder, stem, recipe.container)
    (folder / "meta.yaml").write_text(_meta(model, recipe))
    for name in ("tokenizer.json", "tokenizer_config.json", "config.json"):
        shutil.copyfile(model.folder / name, folder / name)
    if recipe.stub_config:
        (folder / "config.json").write_text(json.dumps({"model_type": model.family, "tokenizer_class": "PreTrainedTokenizerFast"}) + "\n")


def _stems(recipe: Recipe) -> list[str]:
    """File stems of the embeddings, of the chunks without their suffix, and of the head."""
    suffixes = [f"_lut{bits}" for bits in recipe.bits] if recipe.bits else [""] * 3
    return [f"{recipe.prefix}_{part}{suffix}" for part, suffix in zip(("embeddings", "FFN_PF", "lm_head"), suffixes, strict=True)]


def _chunk_stem(recipe: Recipe, index: int) -> str:
    return f"{_stems(recipe)[1]}_chunk_{index + 1:02}of{recipe.chunks:02}" if recipe.chunks else f"{recipe.prefix}_monolithic_full"


def _parts(model: Checkpoint, recipe: Recipe) -> Iterator[tuple[str, dict[str, Graph]]]:
    if recipe.chunks:
        embeddings, _, head = _stems(recipe)
        yield embeddings, {"main": embeddings_graph(model, recipe)}
        yield head, {"main": head_graph(model, recipe)}
    count = recipe.chunks or 1
    for index in range(count):
        stem = _chunk_stem(recipe, index)
        layers = range(len(model.kinds) * index // count, len(model.kinds) * (index + 1) // count)
        yield stem, {name: chunk_graph(model, recipe, layers, name) for name in ("infer", "prefill")}
        if recipe.has("split_rotate"):
            yield f"{stem}_rot", {name: chunk_graph(model, recipe, layers, name) for name in ("infer_rotate", "prefill_rotate")}


def _parameters(recipe: Recipe) -> dict[str, Any]:
    """The keys that the recipe's converter release writes. Names say .mlmodelc whatever the files are."""
    parameters: dict[str, Any] = {"context_length": CONTEXT, "batch_size": recipe.batch, "model_prefix": recipe.prefix}
    embeddings, chunks, head = _stems(recipe)
    first = _chunk_stem(recipe, 0)
    if recipe.chunks:
        parameters |= zip(("lut_embeddings", "lut_ffn", "lut_lmhead"), recipe.bits or ["none"] * 3, strict=True)
        parameters["num_chunks"] = recipe.chunks
    else:
        parameters |= {"lut_bits": "none", "monolithic_model": first + COMPILED}
    if recipe.version == "0.1.1":
        return parameters
    if recipe.chunks:
        ffn = first if recipe.version == "0.3.5" else chunks
        parameters |= {"embeddings": embeddings + COMPILED, "lm_head": head + COMPILED, "ffn": ffn + COMPILED}
    if recipe.has("split_rotate"):
        parameters["pf"] = f"{first}_rot{COMPILED}"
    parameters["split_lm_head"] = len(recipe.head_widths)
    if recipe.version == "0.3.5":
        parameters |= {"vocab_size": sum(recipe.head_widths), "lm_head_chunk_sizes": recipe.head_widths}
    return parameters | recipe.parameters


def _meta(model: Checkpoint, recipe: Recipe) -> str:
    info: dict[str, Any] = {
        "name": f"tiny-{recipe.model}-ctx{CONTEXT}",
        "version": recipe.version,
        "description": f"A test bundle of the tiny {recipe.model} model\nContext length: {CONTEXT}",
        "license": "MIT",
        "author": "Tokenmill",
        "framework": "Core ML",
        "language": "Python",
    }
    if recipe.version != "0.1.1":
        info["architecture"] = model.config["model_type"]
    if not recipe.chunks:
        info["model_type"] = "monolithic"
    lines = _yaml({"model_info": info | {"parameters": _parameters(recipe)}})
    return "\n".join([*lines, "", "# Written by tools/coreml_fixtures", ""])


def _yaml(mapping: Mapping[str, Any]) -> Iterator[str]:
    """Lists come out in block style and tuples in flow style."""
    for key, value in mapping.items():
        if isinstance(value, dict):
            yield from (f"{key}:", *(f"  {line}" for line in _yaml(value)))
        elif isinstance(value, list):
            yield from (f"{key}:", *(f"  - {item}" for item in value))
        elif isinstance(value, str) and "\n" in value:
            yield from (f"{key}: |", *(f"  {line}" for line in value.splitlines()))
        else:
            yield f"{key}: {value if isinstance(value, str) else json.dumps(value)}"
