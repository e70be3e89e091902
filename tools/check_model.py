#!/usr/bin/env python3
"""Check a real model against Transformers: a plain question, thinking, a tool call and its result, and a long prompt.

    check_model.py HuggingFaceTB/SmolLM3-3B

Tokenmill answers each conversation greedily. Transformers then renders the same conversation, and scores Tokenmill's
reply in one pass. A case passes if the prompts have the same ids, the logits after the prompt are close, each token of
the reply is Transformers' first choice or nearly tied with it, and the reply was split into the right parts.

Needs torch, transformers and numpy, and the memory for the model in --dtype.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf
from measuring import run

Json = dict[str, Any]

TOOL_NAME = "get_weather"
WEATHER_TOOL: Json = {
    "type": "function",
    "function": {
        "name": TOOL_NAME,
        "description": "Get the current weather in a city.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}
PASSWORD = "7319"
# A line of the long prompt has about this many tokens.
TOKENS_PER_LINE = 18


@dataclass(frozen=True)
class Case:
    name: str
    messages: list[Json]
    max_tokens: int = 64
    tools: list[Json] = field(default_factory=list)
    thinks: bool = False
    # What a capable model says. A weak model may miss it, so it is reported and not required.
    answer: str = ""


def user(text: str) -> Json:
    return {"role": "user", "content": text}


def make_cases(long_tokens: int, can_think: bool) -> list[Case]:
    question = user("What is the weather in Paris now? Use the tool.")
    call = {"id": "call00001", "type": "function", "function": {"name": TOOL_NAME, "arguments": {"city": "Paris"}}}
    result = {"role": "tool", "tool_call_id": "call00001", "name": TOOL_NAME, "content": '{"celsius": 17, "sky": "cloudy"}'}
    count = long_tokens // TOKENS_PER_LINE
    lines = [f"On day {day}, the mill ground {day * 37 % 90 + 10} sacks of wheat." for day in range(count)]
    lines.insert(count // 4, f"The password of the mill's door is {PASSWORD}.")
    cases = [
        Case("question", [user("What is the capital of Australia?")], answer="Canberra"),
        Case("thinking", [user("What is 12 + 30?")], max_tokens=600, thinks=True, answer="42"),
        Case("tool call", [question], max_tokens=200, tools=[WEATHER_TOOL], answer="Paris"),
        Case("tool result", [question, {"role": "assistant", "content": "", "tool_calls": [call]}, result], tools=[WEATHER_TOOL], answer="17"),
        Case("long prompt", [user("\n".join(lines) + "\n\nWhat is the password of the mill's door?")], answer=PASSWORD),
    ]
    return [case for case in cases if can_think or not case.thinks]


def ask_tokenmill(command: list[object], case: Case, can_think: bool, scratch: Path) -> tuple[Json, np.ndarray]:
    """The reply as `run --json` prints it, and the logits after the prompt."""
    conversation = scratch / "messages.json"
    conversation.write_text(json.dumps({"messages": case.messages, "tools": case.tools}))
    command = [*command, "--messages", conversation, *(["--think" if case.thinks else "--no-think"] if can_think else [])]
    greedy = ["--temperature", 0, "--repeat-penalty", 1]
    reply = json.loads(run(*command, *greedy, "--max-tokens", case.max_tokens, "--json").stdout)
    run(*command, "--dump-logits", scratch / "logits")
    return reply, np.fromfile(scratch / "logits", np.float32)


def prompt_problem(tokenizer: hf.PreTrainedTokenizerBase, case: Case, prompt_ids: list[int]) -> str:
    text = tokenizer.apply_chat_template(
        case.messages, tools=case.tools or None, add_generation_prompt=True, tokenize=False, enable_thinking=case.thinks, thinking=case.thinks
    )
    if case.tools and WEATHER_TOOL["function"]["description"] not in text:
        print("  The template drops tools, so Tokenmill describes them itself. The prompts are not compared.")
        return ""
    if any("tool_calls" in message for message in case.messages) and text.count("Paris") < 2:
        print("  The template drops tool calls, so Tokenmill writes them itself. The prompts are not compared.")
        return ""
    if tokenizer(text, add_special_tokens=False)["input_ids"] == prompt_ids:
        return ""
    return f"the prompts differ:\n{text!r}\n{tokenizer.decode(prompt_ids)!r}"


def parsing_problem(tokenizer: hf.PreTrainedTokenizerBase, case: Case, reply: Json) -> str:
    written = tokenizer.decode(reply["output_ids"])
    if case.thinks and not reply["reasoning"]:
        return "the reply has no reasoning"
    if any(part.strip() not in written for part in (reply["text"], reply["reasoning"] or "")):
        return "the reply has text that the model did not write"
    if any(marker in reply["text"] for marker in tokenizer.get_added_vocab() if marker.startswith(("<", "["))):
        return "the answer has a control token"
    if case.name == "tool call" and TOOL_NAME in reply["text"] and not reply["tool_calls"]:
        return "the tool call was left in the text"
    return ""


def logit_errors(model: hf.PreTrainedModel, reply: Json, logits: np.ndarray) -> tuple[float, np.ndarray]:
    """The largest error in the logits after the prompt, and how far each token of the reply is behind the first choice."""
    output_ids = reply["output_ids"]
    input_ids = torch.tensor([reply["prompt_ids"] + output_ids[:-1]])
    expected = model(input_ids=input_ids, use_cache=False, logits_to_keep=len(output_ids)).logits[0].float().numpy()
    shared = min(len(logits), expected.shape[1])
    error = np.abs(expected[0, :shared] - logits[:shared]).max()
    return float(error), expected.max(axis=1) - expected[np.arange(len(output_ids)), output_ids]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", help="a hub name or a folder")
    parser.add_argument("--tokenmill", default="target/release/tokenmill", help="default: %(default)s")
    parser.add_argument("--gguf", help="give Tokenmill this conversion of the model; a quantized one needs a wider --tolerance")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="of Transformers; default: %(default)s")
    parser.add_argument("--long-tokens", type=int, default=4000, help="the rough length of the long prompt; default: %(default)s")
    parser.add_argument("--tolerance", type=float, default=0.1, help="of a logit; default: %(default)s")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    hf.logging.disable_progress_bar()

    tokenizer = hf.AutoTokenizer.from_pretrained(args.name)
    model_flags = ["--model", args.gguf or args.name, "--device", "cpu"]
    can_think = json.loads(run(args.tokenmill, "inspect", *model_flags, "--json").stdout)["thinking"]
    cases = make_cases(args.long_tokens, can_think)
    # Tokenmill finishes first, so that the model is never in memory twice.
    with tempfile.TemporaryDirectory() as scratch:
        replies = [ask_tokenmill([args.tokenmill, "run", *model_flags], case, can_think, Path(scratch)) for case in cases]
    model = hf.AutoModelForCausalLM.from_pretrained(args.name, dtype=getattr(torch, args.dtype))

    failed = 0
    for case, (reply, logits) in zip(cases, replies, strict=True):
        print(f"{case.name}: {len(reply['prompt_ids'])} prompt tokens")
        said = reply["text"] + "".join(json.dumps(call) for call in reply["tool_calls"])
        print(f"  The answer {'has' if case.answer in said else 'lacks'} {case.answer!r}: {said[:200]!r}")
        error, behind = logit_errors(model, reply, logits)
        print(f"  Logits are within {error:.4f}. {(behind == 0).sum()} of {len(behind)} tokens are Transformers' first choice.")
        problems = [
            prompt_problem(tokenizer, case, reply["prompt_ids"]),
            parsing_problem(tokenizer, case, reply),
            "" if error < args.tolerance else "the logits are not close",
            "" if behind.max() < 2 * args.tolerance else f"token {behind.argmax()} is {behind.max():.3f} behind the first choice",
        ]
        failed += any(problems)
        print(f"  FAIL: {'; '.join(filter(None, problems))}" if any(problems) else "  PASS", flush=True)
    print(f"{len(cases) - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
