"""The tiny embedding models and rerankers. tests/library/encoders.rs writes their folders too, and must get the same files."""

import json
import shutil
from pathlib import Path

from .families import Json
from .recipe import FIXTURES, write_folder

RECIPES = FIXTURES / "encoders"

QUERY = "what turns the wheel?"
TEXTS = ["a", "the mill grinds grain.", "the river turns the wheel, and the wheel turns the stone. " * 9]

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_hidden_layers": 2, "max_position_embeddings": 512}
BERT = {**SIZES, "model_type": "bert", "vocab_size": 128}
ROBERTA = {**BERT, "model_type": "roberta", "pad_token_id": 0, "type_vocab_size": 1, "layer_norm_eps": 1e-5}
NOMIC_BERT = {
    **BERT,
    "model_type": "nomic_bert",
    # These are the keys of the published models, which llama.cpp's converter reads.
    "n_positions": 8192, "max_trained_positions": 2048, "rotary_emb_base": 1000, "activation_function": "swiglu",
    "rotary_emb_fraction": 1.0, "rotary_emb_scale_base": None,
    **dict.fromkeys(["causal", "prenorm", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "rotary_emb_interleaved"], False),
    "layer_norm_eps": 1e-12,
}
MODERNBERT = {
    **BERT,
    "model_type": "modernbert",
    "num_hidden_layers": 4, "local_attention": 12, "global_attn_every_n_layers": 3, "layer_norm_eps": 1e-5,
    "global_rope_theta": 5000.0, "local_rope_theta": 50.0,
    "pad_token_id": 0, "bos_token_id": 2, "cls_token_id": 2, "eos_token_id": 3, "sep_token_id": 3,
}
DECODER = {**SIZES, "vocab_size": 512, "num_key_value_heads": 2, "head_dim": 16, "rms_norm_eps": 1e-6, "tie_word_embeddings": True}
QWEN3 = {**DECODER, "model_type": "qwen3", "pad_token_id": 500}
GEMMA = {
    **DECODER,
    "model_type": "gemma3_text",
    "use_bidirectional_attention": True, "sliding_window": 12, "query_pre_attn_scalar": 16, "num_hidden_layers": 6,
    "rope_theta": 1e6, "rope_local_base_freq": 1e4,
}
ONE_LABEL = {"id2label": {"0": "LABEL_0"}}

# Each has its class, its config, the tiny model whose tokenizer it takes, and its pooling if it embeds.
MODELS: dict[str, tuple[str, Json, str, str | None]] = {
    "roberta": ("RobertaModel", ROBERTA, "bert", "mean"),
    "xlm_roberta": ("XLMRobertaModel", {**ROBERTA, "model_type": "xlm-roberta"}, "bert", "cls"),
    "mpnet": ("MPNetModel", {**BERT, "model_type": "mpnet"}, "bert", "mean"),
    "nomic_bert": ("NomicBertModel", NOMIC_BERT, "bert", "mean"),
    "modernbert": ("ModernBertModel", MODERNBERT, "bert", "mean"),
    "embedding_gemma": ("Gemma3TextModel", GEMMA, "gemma3", "mean"),
    "qwen3_embedding": ("Qwen3Model", QWEN3, "qwen3", "lasttoken"),
    "bert_reranker": ("BertForSequenceClassification", BERT | ONE_LABEL, "bert", None),
    "xlm_roberta_reranker": ("XLMRobertaForSequenceClassification", ROBERTA | ONE_LABEL | {"model_type": "xlm-roberta"}, "bert", None),
    "modernbert_reranker": ("ModernBertForSequenceClassification", MODERNBERT | ONE_LABEL | {"classifier_pooling": "mean"}, "bert", None),
    "qwen3_classifier": ("Qwen3ForSequenceClassification", QWEN3 | ONE_LABEL, "qwen3", None),
    "qwen3_reranker": ("Qwen3ForCausalLM", QWEN3 | {"vocab_size": 520}, "qwen3", None),
}


def write_encoder_folder(recipe: Json, folder: Path) -> None:
    """A recipe also has its tokenizer's model, the text of any more files, and a recipe for each `Dense` module."""
    for path, part in {".": recipe, **recipe["dense"]}.items():
        write_folder(part, folder / path)
        for file in [*(folder / path).glob("tokenizer*"), *(folder / path).glob("chat_template*")]:
            file.unlink()
    for file in (FIXTURES / "tiny" / recipe["tokenizer"]).glob("tokenizer*"):
        shutil.copy(file, folder)
    for name, text in recipe["files"].items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def read(name: str) -> Json:
    recipe: Json = json.loads((RECIPES / f"{name}.json").read_text())
    return recipe
