#!/usr/bin/env python3
"""Add some of llama.cpp's chat templates to a folder of templates, and write expected_more.json with what Transformers renders.

The folder's expected.json supplies the conversations.
"""

import argparse
import json
import shutil
from pathlib import Path

from transformers.utils.chat_template_utils import render_jinja_template

TEMPLATES = [
    "GLM-4.6",
    "LFM2.5-8B-A1B",
    "LFM2.5-Instruct",
    "Mistral-Small-3.2-24B-Instruct-2506",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "NVIDIA-Nemotron-Nano-v2",
    "deepseek-ai-DeepSeek-V3.1",
    "ibm-granite-granite-3.3-2B-Instruct",
    "ibm-granite-granite-4.0",
    "ibm-granite-granite-4.1",
    "openai-gpt-oss-120b",
]
# These are SmolLM2's, as in expected.json.
SPECIAL_TOKENS = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}


def render(template: Path, conversation: dict) -> str:
    prompts, _ = render_jinja_template(
        [conversation["messages"]],
        tools=conversation.get("tools"),
        chat_template=template.read_text(encoding="utf-8"),
        add_generation_prompt=True,
        **SPECIAL_TOKENS,
    )
    return prompts[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder with expected.json")
    parser.add_argument("source", type=Path, help="llama.cpp's models/templates")
    args = parser.parse_args()

    conversations = json.loads((args.folder / "expected.json").read_text(encoding="utf-8"))["conversations"]
    prompts = {}
    for name in TEMPLATES:
        template = Path(shutil.copy(args.source / f"{name}.jinja", args.folder))
        prompts[template.name] = {key: render(template, conversation) for key, conversation in conversations.items()}
    (args.folder / "expected_more.json").write_text(json.dumps({"prompts": prompts}, ensure_ascii=False), encoding="utf-8")


if __name__ == "__main__":
    main()
