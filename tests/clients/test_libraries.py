"""Ordinary code for LangChain, LlamaIndex, LiteLLM, pydantic-ai and lm-eval."""

import json
import subprocess
from enum import Enum
from pathlib import Path

import litellm
import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_ollama import ChatOllama, OllamaEmbeddings, OllamaLLM
from langchain_openai import ChatOpenAI, OpenAI, OpenAIEmbeddings
from llama_index.core import Document, VectorStoreIndex
from llama_index.embeddings.ollama import OllamaEmbedding
from llama_index.embeddings.openai_like import OpenAILikeEmbedding
from llama_index.llms.ollama import Ollama
from llama_index.llms.openai_like import OpenAILike
from pydantic import UUID4, BaseModel, Field
from pydantic_ai import Agent, NativeOutput
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider
from scripted import ANSWER, FIXTURES, SECRET, call, write_model
from served import serving

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
FOX = "Repeat exactly: The quick brown fox jumps over the lazy dog."


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


class Record(BaseModel):
    """A record of a file."""

    id: UUID4
    colours: set[Colour]
    path: Path = Field(json_schema_extra={"maxLength": 9})
    data: bytes = Field(max_length=9)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    caller = write_model(tmp_path_factory.mktemp("models") / "caller", call("read_word", {"path": "word.txt"}))
    models = ["-m", SMOL, "--name", "smol", "-m", MINILM, "--name", "minilm", "-m", caller, "--name", "caller"]
    with serving("tokenmill", "serve", *models) as server:
        yield server.url


def read_word(path: str) -> str:
    """Reads a word from a file."""
    return SECRET if path == "word.txt" else "There is no such file."


CHAT_MODELS = {
    "chat completions": lambda url, model: ChatOpenAI(model=model, base_url=f"{url}/v1", api_key="none"),
    "responses": lambda url, model: ChatOpenAI(model=model, base_url=f"{url}/v1", api_key="none", use_responses_api=True),
    "anthropic": lambda url, model: ChatAnthropic(model=model, base_url=url, api_key="none"),
    "ollama": lambda url, model: ChatOllama(model=model, base_url=url, validate_model_on_init=True),
}


@pytest.mark.parametrize("protocol", CHAT_MODELS)
def test_langchain_streams_calls_a_tool_and_fills_a_class(protocol, url):
    smol = CHAT_MODELS[protocol](url, "smol")
    assert "".join(chunk.text for chunk in smol.stream(FOX)) == FOX.split(": ")[1]
    assert isinstance(smol.with_structured_output(Record).invoke("Make up a record."), Record)

    reader = tool(read_word)
    caller = CHAT_MODELS[protocol](url, "caller").bind_tools([reader])
    messages = [HumanMessage("Find the word.")]
    messages.append(caller.invoke(messages))
    messages.append(reader.invoke(messages[-1].tool_calls[0]))
    assert caller.invoke(messages).text == ANSWER


def test_langchain_completes_and_embeds(url):
    assert OpenAI(model="smol", base_url=f"{url}/v1", api_key="none", temperature=0, max_tokens=2).invoke("A, B, C,") == " D,"
    assert "quick" in OllamaLLM(model="smol", base_url=url).invoke(FOX)
    openai = OpenAIEmbeddings(model="minilm", base_url=f"{url}/v1", api_key="none", check_embedding_ctx_length=False)
    vectors = OllamaEmbeddings(model="minilm", base_url=url).embed_documents(["A river", ""])
    assert openai.embed_documents(["A river", ""])[0] == pytest.approx(vectors[0], abs=1e-5)


@pytest.mark.parametrize("protocol", ["openai", "ollama"])
def test_llamaindex_answers_from_chunks_that_are_longer_than_the_embedding_model_takes(protocol, tmp_path):
    model = write_model(tmp_path / "reader", ["No word is here."])
    with serving("tokenmill", "serve", "-m", model, "-m", MINILM, "--truncate") as server:
        if protocol == "openai":
            options = {"api_base": f"{server.url}/v1", "api_key": "none"}
            llm = OpenAILike(model="reader", is_chat_model=True, **options)
            embeddings = OpenAILikeEmbedding(model_name=MINILM, **options)
        else:
            llm = Ollama(model="reader", base_url=server.url)
            embeddings = OllamaEmbedding(model_name=MINILM, base_url=server.url)
        texts = [f"The password is {SECRET}. " + "Keep the password safe. " * 150, "Bread needs flour and water."]
        index = VectorStoreIndex.from_documents([Document(text=text) for text in texts], embed_model=embeddings)
        assert str(index.as_query_engine(llm=llm, similarity_top_k=1).query("What is the password?")) == ANSWER


@pytest.mark.parametrize("provider", ["openai", "anthropic", "ollama_chat"])
def test_litellm_gets_a_reply_and_recognises_a_full_context(provider, url):
    options = {"model": f"{provider}/smol", "api_base": f"{url}/v1" if provider == "openai" else url, "api_key": "none"}
    assert "quick" in litellm.completion(messages=[{"role": "user", "content": FOX}], **options).choices[0].message.content
    # LiteLLM looks for no such words in Ollama's errors.
    with pytest.raises(litellm.BadRequestError if provider == "ollama_chat" else litellm.ContextWindowExceededError, match="8192"):
        litellm.completion(messages=[{"role": "user", "content": "word " * 9000}], **options)


@pytest.mark.parametrize("model_class", [OpenAIChatModel, OpenAIResponsesModel])
def test_pydantic_ai_calls_a_tool_and_fills_a_class(model_class, url):
    provider = OpenAIProvider(base_url=f"{url}/v1", api_key="none")
    assert Agent(model_class("caller", provider=provider), tools=[read_word]).run_sync("Find the word.").output == ANSWER
    for output_type in (Record, NativeOutput(Record)):
        agent = Agent(model_class("smol", provider=provider), output_type=output_type)
        assert isinstance(agent.run_sync("Make up a record.").output, Record)


def test_lm_eval_gets_the_log_likelihoods_of_transformers(url, project):
    cases = json.loads((FIXTURES / "likelihoods.json").read_text())["cases"]
    (project / "cases.jsonl").write_text("".join(f"{json.dumps(case)}\n" for case in cases))
    task = {
        "task": "mill",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "cases.jsonl"}},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "{{context}}",
        "doc_to_target": "{{continuation}}",
    }
    (project / "mill.yaml").write_text(json.dumps(task))
    model = f"model=smol,base_url={url}/v1/completions,tokenizer={SMOL}"
    options = ["--tasks", "mill", "--include_path", ".", "--batch_size", "3", "--log_samples", "--output_path", "out"]
    subprocess.run(["lm_eval", "--model", "local-completions", "--model_args", model, *options], check=True, timeout=300)
    samples = [json.loads(line) for line in next(project.glob("out/*/samples_*.jsonl")).read_text().splitlines()]
    assert len(samples) == len(cases)
    for sample in samples:
        log_likelihood, is_greedy = sample["filtered_resps"][0]
        assert float(log_likelihood) == pytest.approx(sample["doc"]["log_likelihood"], abs=0.01)
        assert str(is_greedy) == str(sample["doc"]["is_greedy"])
