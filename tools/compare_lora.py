#!/usr/bin/env python3
"""Make an adapter of rank 16 on all linear layers of a model, compare the logits with PEFT's, and time it beside the base.

Needs: torch, transformers, peft and numpy.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import numpy as np
import transformers as hf
from measuring import run
from peft_adapters import adapt, last_logits

TEXT = "The mill stands by the river, and its wheel has turned for two hundred years. Each autumn, the farmers bring"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tokenmill", type=Path)
    parser.add_argument("folder", type=Path, help="a model as Transformers saves it")
    parser.add_argument("--quant", action="append", default=[], help="also time this type; may be repeated")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        adapter, dump = Path(scratch, "adapter"), Path(scratch, "logits")
        model = adapt(args.folder, adapter, 0, 0.02, r=16, lora_alpha=32, target_modules="all-linear")
        prompt = hf.AutoTokenizer.from_pretrained(args.folder)(TEXT)["input_ids"]
        expected = last_logits(model, prompt).numpy()
        with model.disable_adapter():
            effect = np.abs(last_logits(model, prompt).numpy() - expected).max()
        del model
        run(args.tokenmill, "run", "-m", args.folder, "--lora", adapter, "--prompt-ids", ",".join(map(str, prompt)), "--dump-logits", dump)
        error = np.abs(np.fromfile(dump, np.float32) - expected).max()
        print(f"The adapter moves a logit by up to {effect:.2f}, and the largest error is {error:.4f}.")

        for quant in [[], *(["--quant", name] for name in args.quant)]:
            command = [args.tokenmill, "bench", "-m", args.folder, "--json", *quant]
            rounds = [[json.loads(run(*command, *lora).stdout) for lora in ([], ["--lora", adapter])] for _ in range(args.rounds)]
            for key in ("prefill_tokens_per_second", "decode_tokens_per_second"):
                base = statistics.median(without[key] for without, _ in rounds)
                kept = statistics.median(adapted[key] / without[key] for without, adapted in rounds)
                print(f"{' '.join(quant) or 'as published'}, {key}: {base:.1f}, of which the adapter costs {1 - kept:.1%}", flush=True)


if __name__ == "__main__":
    main()
