#!/usr/bin/env python3
"""Write the recipes of the tiny embedding models and rerankers, with what sentence-transformers and Transformers give for them.

With --real, write tests/fixtures/real-encoders.json, which has the same for some published models.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
import transformers as hf
from make_seeded_models import list_tensors
from seeded_models.encoders import MODELS, QUERY, RECIPES, TEXTS, write_encoder_folder
from seeded_models.families import Json
from sentence_transformers import CrossEncoder, SentenceTransformer

PROMPTS = {"query": "query: ", "document": "text: "}

QWEN3_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n<Query>: {}\n<Document>: {}"
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)

REAL_EMBEDDERS = ["sentence-transformers/all-mpnet-base-v2", "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"]
REAL_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
REAL_QUERY = "What makes a water mill turn?"
REAL_TEXTS = [
    "The river turns the wheel, and the wheel turns the millstone.",
    "Die Mühle mahlt Getreide.  Ｆｕｌｌ－ｗｉｄｔｈ ﬁne\u00a0print\r\n",
    "Река вращает колесо. 川が水車を回す。 النهر يدير العجلة. नदी पहिया घुमाती है। 🙂",
]


def rounded(values: list[float]) -> list[float]:
    return [round(value, 5) for value in values]


def module_files(name: str, pooling: str) -> tuple[dict[str, str], Json]:
    """The files of sentence-transformers, and the recipes of the `Dense` modules."""
    dense = {}
    for path, (inputs, outputs) in {"2_Dense": (64, 96), "3_Dense": (96, 64)}.items() if name == "embedding_gemma" else []:
        config = {"in_features": inputs, "out_features": outputs, "bias": False, "activation_function": "torch.nn.modules.linear.Identity"}
        dense[path] = {"config": json.dumps(config), "seed": inputs, "tensors": {"linear.weight": [[outputs, inputs], -0.2, 0.2]}}
    paths = {"": "Transformer", "1_Pooling": "Pooling", **dict.fromkeys(dense, "Dense"), "4_Normalize": "Normalize"}
    files = {
        "modules.json": [{"name": path or "0", "path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in paths.items()],
        "1_Pooling/config.json": {"embedding_dimension": 64, "pooling_mode": pooling},
        "sentence_bert_config.json": {"max_seq_length": 500},
        "config_sentence_transformers.json": {"prompts": PROMPTS},
    }
    return {path: json.dumps(value) for path, value in files.items()}, dense


def with_yes_and_no(tokenizer: Path) -> str:
    """A tiny tokenizer.json, with the two words that Qwen3-Reranker answers with."""
    parts = json.loads(tokenizer.read_text())
    last = max(parts["added_tokens"], key=lambda token: token["id"])
    words = enumerate(["yes", "no"], last["id"] + 1)
    parts["added_tokens"] += [last | {"id": index, "content": word, "special": False, "single_word": True} for index, word in words]
    return json.dumps(parts, separators=(",", ":"), ensure_ascii=False)


def scores(class_name: str, folder: Path) -> list[float]:
    model = getattr(hf, class_name).from_pretrained(folder, dtype=torch.float32)
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    logits = []
    for text in TEXTS:
        texts = [QWEN3_PROMPT.format(QUERY, text)] if class_name.startswith("Qwen3") else [QUERY, text]
        output = model(**tokenizer(*texts, return_tensors="pt", return_token_type_ids=class_name.startswith("Bert"))).logits[0]
        if class_name.endswith("CausalLM"):
            yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])
            output = output[-1, yes] - output[-1, no]
        logits.append(output.item())
    return rounded(torch.tensor(logits).sigmoid().tolist())


def make(name: str, folder: Path) -> None:
    class_name, config, tokenizer, pooling = MODELS[name]
    config = {"architectures": [class_name], **config}
    files, dense = module_files(name, pooling) if pooling else ({}, {})
    if class_name.endswith("CausalLM"):
        files["tokenizer.json"] = with_yes_and_no(RECIPES.parent / "tiny" / tokenizer / "tokenizer.json")
    recipe: Json = {"config": json.dumps(config), "seed": 1, "tensors": list_tensors(class_name, config, folder)}
    recipe |= {"tokenizer": tokenizer, "files": files, "dense": dense}
    write_encoder_folder(recipe, folder)
    if pooling:
        model = SentenceTransformer(str(folder), model_kwargs={"dtype": torch.float32})
        model.tokenizer.pad_token = model.tokenizer.pad_token or model.tokenizer.eos_token
        vectors = [*model.encode(TEXTS, batch_size=1), model.encode(QUERY, prompt_name="query")]
        recipe["vectors"] = [rounded(vector.tolist()) for vector in vectors]
    else:
        recipe["scores"] = scores(class_name, folder)
    (RECIPES / f"{name}.json").write_text(json.dumps(recipe, separators=(",", ":"), ensure_ascii=False) + "\n")


def make_real() -> None:
    vectors = {name: [rounded(vector) for vector in SentenceTransformer(name).encode(REAL_TEXTS).tolist()] for name in REAL_EMBEDDERS}
    # The last document is too long, and is truncated.
    documents = [*REAL_TEXTS, "A mill grinds grain. " * 150]
    found = CrossEncoder(REAL_RERANKER).predict([(REAL_QUERY, text) for text in documents], activation_fn=torch.nn.Sigmoid())
    references = {"texts": REAL_TEXTS, "vectors": vectors, "query": REAL_QUERY, "documents": documents, "scores": found.tolist()}
    (RECIPES.parent / "real-encoders.json").write_text(json.dumps(references, separators=(",", ":"), ensure_ascii=False) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=MODELS, action="append", help="may be repeated; default: all")
    parser.add_argument("--real", action="store_true")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    if args.real:
        make_real()
        return
    RECIPES.mkdir(exist_ok=True)
    for name in args.model or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            make(name, Path(folder))


if __name__ == "__main__":
    main()
