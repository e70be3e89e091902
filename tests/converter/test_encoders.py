"""Embedding models and rerankers give the same results from the GGUF file of llama.cpp's converter as from their folder.

Where a family has a kind of tokenizer of its own, the tiny model gets the published one.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from seeded_models import encoders

XLM_ROBERTA = ("FacebookAI/xlm-roberta-base", {"vocab_size": 250002, "pad_token_id": 1})
MODERNBERT = ("answerdotai/ModernBERT-base", {"vocab_size": 50368, "bos_token_id": 50281, "eos_token_id": 50282, "sep_token_id": 50282})
TOKENIZERS = {
    "roberta": ("FacebookAI/roberta-base", {"vocab_size": 50265, "pad_token_id": 1}),
    "xlm_roberta": XLM_ROBERTA,
    "xlm_roberta_reranker": XLM_ROBERTA,
    "modernbert": MODERNBERT,
    "modernbert_reranker": MODERNBERT,
}
# llama.cpp has no MPNet, and takes a Qwen3 classifier for a language model.
NAMES = sorted(set(encoders.MODELS) - {"mpnet", "qwen3_classifier"})
TEXTS = [*encoders.TEXTS, "Die Mu\u0308hle  mahlt. Ｆｕｌｌ ﬁne Река 川が水車を回す 🙂", "it has a </s> or a [SEP] or a <mask>"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("encoders")
    for name in NAMES:
        recipe = encoders.read(name)
        repository, changes = TOKENIZERS.get(name, (None, {}))
        # The converter tells Qwen3-Reranker by its name.
        changes = changes | {"_name_or_path": name.replace("_", "-")}
        config = json.loads(recipe["config"]) | changes
        recipe["config"] = json.dumps(config)
        for tensor, (shape, _, _) in recipe["tensors"].items():
            if tensor.endswith(("word_embeddings.weight", "tok_embeddings.weight")):
                shape[0] = config["vocab_size"]
        encoders.write_encoder_folder(recipe, root / name)
        if repository:
            files = ["tokenizer.json", "tokenizer_config.json", "sentencepiece.bpe.model"]
            for path in map(Path(snapshot_download(repository, allow_patterns=files)).joinpath, files):
                if path.exists():
                    shutil.copy(path, root / name)
    tool = Path(encoders.__file__).parents[1] / "make_tiny_gguf.py"
    subprocess.run([sys.executable, tool, os.environ["LLAMA_CPP_SOURCE"], root, *NAMES], check=True)
    return root


def run(model, *words):
    lines = "\n".join(map(json.dumps, TEXTS))
    return subprocess.run(["tokenmill", *words, "-m", model], input=lines, capture_output=True, text=True, check=False)


def results(model, key, *words):
    done = run(model, *words)
    assert done.returncode == 0, done.stderr
    return np.array([row[key] for row in sorted(map(json.loads, done.stdout.splitlines()), key=lambda row: row["index"])])


@pytest.mark.parametrize("name", [name for name in NAMES if name != "bert_reranker"])
def test_the_gguf_file_matches_the_folder(root, name):
    task = ["relevance_score", "rerank", encoders.QUERY] if name.endswith("reranker") else ["embedding", "embed"]
    assert np.abs(results(root / name / "model.gguf", *task) - results(root / name, *task)).max() < 1e-3


def test_a_bert_reranker_is_refused_since_the_converter_drops_its_pooler(root):
    assert "pooler" in run(root / "bert_reranker/model.gguf", "rerank", encoders.QUERY).stderr
