"""The reference for `--generate --data`."""

from benchmark.core.config import GENERATE, Config
from benchmark.workloads.generate import DatasetGenerate
from exporters.cache.store import Artifact
from exporters.data.batching import ARRIVAL, BatchingConfig
from exporters.data.dataset import TEXT, Dataset, DatasetItem
from exporters.data.examples import load_inputs
from exporters.spec import ModelSpec
from tests.support.generative_models import (
    CHAT_TEMPLATE,
    VOCABULARY_SIZE,
    generate_expected_tokens,
    make_byte_tokenizer,
    open_generation_pipeline,
    save_generative_model,
)


def test_prompts_of_chats_and_texts_equal_apply_chat_template(tmp_path):
    from exporters.generation_reference import build_from_dataset

    directory = save_generative_model("llama", tmp_path / "model", chat_template=CHAT_TEMPLATE)
    task, _ = open_generation_pipeline(directory, "llama")
    messages = ({"role": "user", "content": "Hi"},)
    dataset = Dataset("rows", "", TEXT, (DatasetItem(1, (), messages=messages), DatasetItem(2, ("Hi",))))
    spec = ModelSpec("tiny", str(directory), "identity", "AutoModelForCausalLM", input_count=2)
    pipeline_artifact = Artifact(task.directory, {})
    build_from_dataset(tmp_path, pipeline_artifact, spec, dataset, BatchingConfig(2, ARRIVAL), 4)
    tokenizer = make_byte_tokenizer(chat_template=CHAT_TEMPLATE)
    expected = tokenizer.apply_chat_template(list(messages), add_generation_prompt=True).input_ids
    assert [inputs["input_ids"].tolist() for inputs in load_inputs(tmp_path)] == [[expected, expected]]


def test_timed_requests_end_with_reply_of_transformers(tmp_path):
    from exporters.generation_reference import build_from_dataset

    end_tokens = {"eos_token_id": list(range(2, VOCABULARY_SIZE, 8))}
    directory = save_generative_model("llama", tmp_path / "model", end_tokens)
    task, decoder = open_generation_pipeline(directory, "llama")
    prompts = ["a", "b b", "c c c", "one two one two"]
    dataset = Dataset("rows", "", TEXT, tuple(DatasetItem(row, (text,)) for row, text in enumerate(prompts)))
    spec = ModelSpec("tiny", str(directory), "identity", "AutoModelForCausalLM", input_count=2)
    metadata = build_from_dataset(tmp_path, Artifact(task.directory, {}), spec, dataset, BatchingConfig(1), 40)
    decoder.config = Config(
        "tiny", "torch", workload=GENERATE, workload_options='{"generate": 40}', speculative_tokens=3
    )
    workload = DatasetGenerate(decoder, Artifact(tmp_path, metadata))
    workload.prepare()
    replies = []
    for set_up_batch in workload.get_setup_actions(range(len(prompts))):
        set_up_batch()
        workload.step()
        replies.append([tokens.item() for tokens in workload.generated_tokens])
    assert replies == generate_expected_tokens(directory, "llama", prompts, 40)
    assert len(set(map(len, replies))) > 1
    assert workload.check(1e-4, thorough=True)[1] == ""
