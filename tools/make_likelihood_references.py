"""Write the log-likelihoods that Transformers gives some continuations, for the test of lm-eval.

    make_likelihood_references.py tests/fixtures/likelihoods.json

It needs torch and transformers.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIRS = [
    ("The capital of France is", " Paris"),
    ("The capital of France is", " a kind of cheese"),
    ("A, B, C,", " D, E"),
    ("Question: What turns a mill?\nAnswer:", " Wind or water, in most cases."),
    ("She ordered a", " café crème 🙂"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    network: Any = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    cases = []
    for context, continuation in PAIRS:
        start = len(tokenizer.encode(context))
        ids = torch.tensor(tokenizer.encode(context + continuation))
        with torch.no_grad():
            logprobs = network(ids[None]).logits[0, start - 1 : -1].log_softmax(-1)
        total = float(logprobs.gather(1, ids[start:, None]).sum())
        is_greedy = bool((logprobs.argmax(-1) == ids[start:]).all())
        cases.append({"context": context, "continuation": continuation, "log_likelihood": round(total, 4), "is_greedy": is_greedy})
    reference = {"model": MODEL, "reference": f"transformers {transformers.__version__}, float32", "cases": cases}
    args.output.write_text(json.dumps(reference, indent=1) + "\n")


if __name__ == "__main__":
    main()
