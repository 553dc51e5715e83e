"""Language models of many architectures, tiny and with random weights, and models' own code."""

import json
import shutil

import pytest
import torch
import transformers

from endpoints import Endpoint
from gateways import complaint
from harness import Server, wait_for, write
from modelport.core.errors import SetupError
from modelport.formats import pretrained
from pretrained import SMOL, download

pytestmark = pytest.mark.usefixtures("one_thread")

SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 512,
    "initializer_range": 0.3,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
LLAMA = {"num_key_value_heads": 2, "intermediate_size": 32, "max_position_embeddings": 100_000}
WINDOW = {**LLAMA, "sliding_window": 20, "head_dim": 8}
MIXED = {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
BATCHED = {
    "llama": LLAMA,
    "mistral": WINDOW,
    "qwen3": {**MIXED, "use_sliding_window": True},
    "gemma3_text": MIXED,
    "mixtral": {**LLAMA, "num_local_experts": 4},
    "phi3": LLAMA,
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 32},
}
IN_TURNS = {
    "gemma2": MIXED,
    "bloom": {},
    "mamba": {},
    "t5": {
        "d_ff": 32,
        "num_decoder_layers": 2,
        "d_kv": 8,
        "decoder_start_token_id": 0,
        "initializer_factor": 3.0,
    },
}
OWN_CODE = """
import transformers

open({mark!r}, "w").close()

class Config(transformers.LlamaConfig):
    model_type = "own"

class OwnForCausalLM(transformers.LlamaForCausalLM):
    config_class = Config
"""


def make(folder, kind, **options):
    torch.manual_seed(0)
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.for_model(kind, **SIZES | options)
    model = auto.from_config(config).eval()
    model.save_pretrained(folder)
    shutil.copy(f"{download(SMOL)}/tokenizer.json", folder)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    write(folder / "tokenizer_config.json", json.dumps(settings))
    return model


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder, "--on-demand") as running:
        yield running


def complete(server, model, prompt, **fields):
    fields = {"model": model, "prompt": prompt, "temperature": 0, **fields}
    return server.web.post("/v1/completions", json=fields)


@pytest.mark.parametrize("kind", [*BATCHED, *IN_TURNS])
def test_it_writes_what_transformers_does(server, folder, kind):
    """The prompts pass the window, one step's budget, and the first size of a cache."""
    model = make(folder / kind, kind, **(BATCHED | IN_TURNS)[kind])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / kind)
    prompts, expected = [torch.randint(50, 100, (size,)).tolist() for size in (3, 300, 30)], []
    for prompt in prompts:
        tokens = model.generate(torch.tensor([prompt]), max_new_tokens=140, do_sample=False)[0]
        expected.append(
            tokenizer.decode(tokens[kind == "t5" or len(prompt) :], skip_special_tokens=True)
        )
    answer = complete(server, kind, prompts, max_tokens=140).json()
    assert [choice["text"] for choice in answer["choices"]] == expected
    assert len(set(expected)) == 3
    assert (f"`{kind}`: its requests take turns" in server.log) == (kind in IN_TURNS)


def test_a_model_with_no_chat_template_says_so(server, folder):
    make(folder / "base", "gpt2")
    body = {"model": "base", "messages": [{"role": "user", "content": "Hi"}]}
    assert "no chat template" in complaint(server.web.post("/v1/chat/completions", json=body), 400)


def test_a_models_own_sampling_is_the_default(server, folder):
    make(folder / "keen", "llama", **LLAMA)
    edit(folder / "keen/generation_config.json", do_sample=True, top_k=1)
    usual, greedy, free = (
        complete(server, "keen", [50], **fields).json()["choices"][0]["text"]
        for fields in ({"temperature": None}, {}, {"temperature": 2, "top_k": 0, "seed": 1})
    )
    assert usual == greedy != free


def test_a_reader_that_stalls_holds_nobody_up(server, folder):
    """The model's long name is in every chunk, so the socket's buffers soon fill."""
    make(folder / (name := "n" * 200), "llama", **LLAMA)
    body = {"model": name, "prompt": [50], "n": 24, "max_tokens": 1000, "stream": True}
    with server.web.stream(
        "POST", "/v1/completions", json=body | {"logit_bias": {"60": 100}}
    ) as slow:
        assert complete(server, name, [50]).status_code == 200
        wait_for(lambda: server.metric("nv_inference_request_success", model=name) == 2)
        events = [json.loads(line[5:]) for line in slow.iter_lines() if line.startswith("data: {")]
    assert sum(len(event["choices"][0]["text"]) for event in events) == 24_000
    assert len(events) < 24_000


def test_in_a_sagemaker_container_it_takes_both_kinds_of_body(tmp_path):
    make(tmp_path / "model", "llama", **LLAMA)
    with Endpoint(tmp_path) as endpoint:
        text = endpoint.invoke({"prompt": "A", "temperature": 0}).json()["choices"][0]["text"]
        body = {"inputs": "A", "parameters": {"max_new_tokens": 16, "do_sample": False}}
        assert endpoint.invoke(body).json() == [{"generated_text": f"A{text}"}]


def test_a_models_own_code_runs_only_if_it_is_trusted(server, folder, tmp_path):
    make(own := folder / "own", "llama", **LLAMA)
    write(own / "code_of_mine.py", OWN_CODE.format(mark=str(tmp_path / "ran")))
    classes = {
        "AutoConfig": "code_of_mine.Config",
        "AutoModelForCausalLM": "code_of_mine.OwnForCausalLM",
    }
    edit(own / "config.json", model_type="own", architectures=["OwnForCausalLM"], auto_map=classes)
    assert "--trust-remote-code" in complaint(complete(server, "own", "A"), 500)
    assert not (tmp_path / "ran").exists()
    env = {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    with Server(own, "--trust-remote-code", env=env) as trusting:
        assert complete(trusting, "own", "A").status_code == 200
    assert (tmp_path / "ran").exists()


def test_only_the_files_that_are_needed_come_from_the_hub():
    wanted = [
        "config.json",
        "model.safetensors.index.json",
        "2_Dense/pytorch_model.bin",
        "spiece.model",
    ]
    spare = [
        "pytorch_model-1-of-2.bin",
        "onnx/model.onnx",
        "tf_model.h5",
        "inference.py",
        ".gitattributes",
    ]
    items = dict.fromkeys([*wanted, *spare, "modeling.py"])
    assert list(pretrained.needed(items, "hf://a/b", trusted=False)) == wanted
    assert list(pretrained.needed(items, "hf://a/b", trusted=True)) == [*wanted, "modeling.py"]
    with pytest.raises(SetupError, match="--trust-remote-code"):
        pretrained.needed(items | {"code/inference.py": None}, "hf://a/b", trusted=False)
