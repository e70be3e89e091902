#!/usr/bin/env python3
"""Write tests/fixtures/lora: two adapters for the tiny Llama, one of them in GGUF too, with PEFT's logits.

Needs: torch, transformers 5.27, peft 0.22, and what llama.cpp's converter needs.
"""

import argparse
import json
from pathlib import Path

import peft
from peft_adapters import adapt, convert, last_logits, load

FIXTURES = Path(__file__).parents[1] / "tests" / "fixtures"
BASE = FIXTURES / "tiny" / "llama"
FOLDER = FIXTURES / "lora"
KEPT_LOGITS = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("llama_cpp_source_dir", type=Path)
    args = parser.parse_args()

    adapt(BASE, FOLDER / "plain", 1, r=4, lora_alpha=8, target_modules="all-linear")
    adapt(
        BASE,
        FOLDER / "patterns",
        2,
        r=2,
        lora_alpha=3,
        use_rslora=True,
        target_modules=["q_proj", "k_proj", "down_proj", "lm_head"],
        rank_pattern={"layers.1.self_attn.q_proj": 18, "down_proj": 3},
        alpha_pattern={r"^model\.layers\.0\..*k_proj": 9},
    )
    for name in ("plain", "patterns"):
        path = FOLDER / name / "adapter_config.json"
        config = json.loads(path.read_text())
        config |= {"base_model_name_or_path": "tiny/llama", "target_modules": sorted(config["target_modules"])}
        path.write_text(json.dumps(config, indent=2) + "\n")
    convert(args.llama_cpp_source_dir, BASE, FOLDER / "plain", FOLDER / "plain.gguf").check_returncode()

    prompt = json.loads((BASE / "golden.json").read_text())["prompt_ids"]
    model = peft.PeftModel.from_pretrained(load(BASE), FOLDER / "plain", adapter_name="plain")
    model.load_adapter(FOLDER / "patterns", adapter_name="patterns")
    logits = {}
    for names in (["plain"], ["patterns"], ["plain", "patterns"]):
        model.base_model.set_adapter(names)
        logits["+".join(names)] = last_logits(model, prompt)
    model.base_model.set_adapter("plain")
    with peft.helpers.rescale_adapter_scale(model, 0.5):
        logits["half of plain"] = last_logits(model, prompt)
    kept = {name: [round(value, 4) for value in row[:KEPT_LOGITS].tolist()] for name, row in logits.items()}
    (FOLDER / "logits.json").write_text(json.dumps(kept) + "\n")


if __name__ == "__main__":
    main()
