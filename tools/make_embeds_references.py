#!/usr/bin/env python3
"""Write tests/fixtures/inputs_embeds.json: Transformers' logits for tokens with embeddings between them.

Needs: torch, transformers 5.27, accelerate, safetensors, numpy. tests/library/session.rs feeds the same.
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers as hf
from seeded_models import recipe

# Gemma scales its embeddings before `inputs_embeds` would replace them, and Granite after.
NAMES = ["llama", "gemma3", "qwen3_5", "granite", "nemotron_h"]
KEPT_LOGITS = 16


def logits(folder: Path) -> list[float]:
    architecture = json.loads((folder / "config.json").read_text())["architectures"][0]
    model = getattr(hf, architecture).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").float()
    before, after = (model.get_input_embeddings()(torch.tensor(ids)) for ids in ([30, 31, 32], [33]))
    width = before.shape[1]
    between = (torch.arange(5 * width) * 37 % 101 / 101 - 0.5).reshape(5, width)
    output = model(inputs_embeds=torch.cat([before, between, after])[None], use_cache=False)
    return [round(value, 4) for value in output.logits[0, -1, :KEPT_LOGITS].tolist()]


def main() -> None:
    references = {}
    for name in NAMES:
        with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
            folder = recipe.FIXTURES / "tiny" / name
            if not folder.exists():
                folder = Path(scratch)
                recipe.write_folder(recipe.read(name), folder)
            references[name] = logits(folder)
    (recipe.FIXTURES / "inputs_embeds.json").write_text(json.dumps(references) + "\n")


if __name__ == "__main__":
    main()
