#!/usr/bin/env python3
"""Write a tiny random BERT, and what sentence-transformers makes of some texts with it and with all-MiniLM-L6-v2.

Usage: make_embedding_references.py tests/fixtures, then make_tiny_gguf.py for the folder `bert`.
"""

import argparse
import json
import string
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer, models
from transformers import BertConfig, BertModel, BertTokenizerFast

TEXTS = [
    "a",
    "The mill grinds grain.",
    "Café ÜBER naïve, isn't it?",
    "日本語 and 🙂 are rare",
    "  line one\r\nline\ttwo  ",
    "fn main() { println!(\"{}\", 6 * 7); }",
]
LONG = "The river turns the wheel, and the wheel turns the stone. "


def write_json(path: Path, value: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, ensure_ascii=False) + "\n")


def vectors(model: SentenceTransformer, texts: list[str]) -> list[list[float]]:
    assert all(len(model.tokenizer(text).input_ids) <= model.max_seq_length for text in texts)
    return [[round(x, 6) for x in vector] for vector in model.encode(texts).tolist()]


def tiny(folder: Path) -> None:
    letters = string.ascii_lowercase + string.digits
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *string.punctuation, *(f"##{letter}" for letter in letters)]
    words += ["the", "mill", "river", "wheel", "turn", "##ne", "##ind", "and", "日"]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.txt").write_text("\n".join(words))
    BertTokenizerFast(str(folder / "vocab.txt")).save_pretrained(folder)
    for unused in ("vocab.txt", "special_tokens_map.json"):
        (folder / unused).unlink()

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_hidden_layers": 2}
    model = BertModel(BertConfig(vocab_size=len(words), max_position_embeddings=320, **sizes))
    for name, parameter in model.named_parameters():
        parameter.data = (torch.randn_like(parameter) * 0.15 + ("LayerNorm.weight" in name)).half().float()
    model.half().save_pretrained(folder)
    kinds = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [{"name": kind, "path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in kinds.items()]
    write_json(folder / "modules.json", modules)
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": 64, "pooling_mode_mean_tokens": True})
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 300})

    texts = [*TEXTS, LONG * 14]
    exact = {"dtype": torch.float32}
    golden = {"texts": texts, "as_saved": vectors(SentenceTransformer(str(folder), model_kwargs=exact), texts)}
    for pooling in ("cls", "lasttoken", "max", "mean", "mean_sqrt_len_tokens"):
        parts = [models.Transformer(str(folder), model_args=exact), models.Pooling(64, pooling)]
        golden[pooling] = vectors(SentenceTransformer(modules=parts), texts[:2])
    write_json(folder / "golden.json", golden)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("fixtures", type=Path)
    fixtures = parser.parse_args().fixtures
    texts = [*TEXTS, LONG * 19]
    tiny(fixtures / "tiny/bert")
    real = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    write_json(fixtures / "all-minilm-l6-v2.json", {"texts": texts, "vectors": vectors(real, texts)})


if __name__ == "__main__":
    main()
