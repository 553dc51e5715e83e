"""A real chat model on OpenAI's routes, beside what transformers itself writes."""

import json

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from gateways import Gateway, client, complaint, text_of
from harness import Server, wait_for, write
from pretrained import SMOL, download

pytestmark = pytest.mark.usefixtures("one_thread")

NAME = "SmolLM2-135M-Instruct"
FRANCE = "What is the capital of France?"
STORY = "Write a very long story about a dragon."


@pytest.fixture(scope="module")
def server():
    download(SMOL)
    with Server(f"hf://{SMOL}", "--max-batch-size=4") as running:
        running.openai = client(running)
        yield running


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(download(SMOL))


@pytest.fixture(scope="module")
def generate(tokenizer):
    """The greedy text of transformers, and the counts of the prompt's tokens and its own."""
    model = AutoModelForCausalLM.from_pretrained(download(SMOL), dtype=torch.float32)

    def run(prompt, most, chat=True, **options):
        if chat:
            prompt = tokenizer.apply_chat_template(
                user(prompt), tokenize=False, add_generation_prompt=True
            )
        tokens = tokenizer(prompt, return_tensors="pt")
        size = tokens.input_ids.shape[1]
        written = model.generate(**tokens, max_new_tokens=most, do_sample=False, **options)[
            0, size:
        ]
        return tokenizer.decode(written, skip_special_tokens=True), size, len(written)

    return run


def user(content):
    return [{"role": "user", "content": content}]


def chat(server, content, **options):
    options = {"model": SMOL, "temperature": 0, "max_tokens": 12, **options}
    return server.openai.chat.completions.create(messages=user(content), **options)


def said(server, content, **options):
    return [choice.message.content for choice in chat(server, content, **options).choices]


def post(server, path="chat/completions", **fields):
    body = json.dumps({"model": NAME, "messages": user("Hi"), "max_tokens": 1, **fields})
    return server.web.post(f"/v1/{path}", content=body)


def test_a_chat_whole_and_streamed(server, generate):
    text, read, written = generate(FRANCE, 12)
    whole = chat(server, [{"type": "text", "text": part} for part in (FRANCE[:6], FRANCE[6:])])
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (text, "stop")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (read, written)
    assert (whole.model, "Paris" in text, whole._request_id[:4]) == (NAME, True, "req_")
    *chunks, counted = chat(server, FRANCE, stream=True, stream_options={"include_usage": True})
    assert (text_of(chunks), counted.choices) == (text, [])
    assert (counted.usage.prompt_tokens, counted.usage.completion_tokens) == (read, written)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [c.choices[0].finish_reason for c in chunks] == [None] * written + ["stop"]


@pytest.mark.slow
def test_requests_that_share_steps_write_what_they_would_alone(server, generate, pool):
    """There are more than slots, and one prompt takes several steps to read."""
    long = "Count these: " + "apple, pear, " * 100
    asked = [(STORY, 14), (long, 6), ("Repeat: 東京 🚀 é", 12), (FRANCE, 3), ("Hi", 9), ("2+2?", 5)]
    before = server.stats(NAME)["execution_count"]
    answers = list(
        pool.map(lambda a: text_of(chat(server, a[0], max_tokens=a[1], stream=True)), asked)
    )
    steps = server.stats(NAME)["execution_count"] - before
    expected = [generate(*each) for each in asked]
    assert answers == [text for text, _, _ in expected]
    assert steps < sum(written for _, _, written in expected)


def test_a_request_joins_a_running_one_and_a_caller_that_leaves_frees_its_place(server):
    endless = {"max_tokens": 8000, "logit_bias": {"2": -100}, "stream": True}
    streams = [chat(server, STORY, **endless) for _ in range(3)]
    assert "Paris" in said(server, FRANCE)[0]
    streams.append(chat(server, STORY, **endless))
    for stream in streams:
        stream.close()
    assert "Paris" in said(server, FRANCE)[0]
    wait_for(lambda: server.metric("nv_inference_request_failure", reason="CANCELED") == 4)


def test_limits_and_stops(server, generate):
    cut = chat(server, STORY, max_completion_tokens=3).choices[0]
    assert (cut.message.content, cut.finish_reason) == (generate(STORY, 3)[0], "length")
    for stop, text in [
        ("tal of Fr", "The capi"),
        (["is X", " Pa", "s."], "The capital of France is"),
    ]:
        chunks = list(chat(server, FRANCE, stop=stop, stream=True))
        assert (text_of(chunks), chunks[-1].choices[0].finish_reason) == (text, "stop")
    assert said(server, FRANCE, stop="capital city", max_tokens=2) == ["The capital"]


def test_sampling(server, generate, pool):
    wild = {"temperature": 1.5, "max_tokens": 6}
    first = said(server, STORY, n=6, seed=7, **wild)
    again, other, *unseeded = pool.map(
        lambda s: said(server, STORY, n=2, seed=s, **wild), [7, 8, None, None]
    )
    assert again == first[:2]
    assert len({*first, *other, *unseeded[0], *unseeded[1]}) >= 11
    greedy = [generate(STORY, 6)[0]]
    assert said(server, STORY, top_p=0.001, **wild) == greedy
    assert said(server, STORY, extra_body={"top_k": 1}, **wild) == greedy


def complete(server, prompt, **options):
    return server.openai.completions.create(
        model=NAME.lower(), prompt=prompt, temperature=0, **options
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.slow
def test_completions(server, generate, tokenizer):
    prompts = ["One, two, three,", "la " * 11 + "la"]
    texts = [generate(prompt, 16, chat=False)[0] for prompt in prompts]
    whole = complete(server, prompts, n=2)
    assert [(c.index, c.text) for c in whole.choices] == list(
        enumerate(sorted(texts * 2, key=texts.index))
    )
    pieces = complete(server, tokenizer.encode(prompts[0]), stream=True)
    assert "".join(piece.choices[0].text for piece in pieces) == texts[0]
    varied = complete(server, prompts[1], extra_body={"repetition_penalty": 2}).choices[0].text
    assert texts[1] != varied == generate(prompts[1], 16, False, repetition_penalty=2.0)[0]

    def penalize(tokens, scores):
        written = tokens[0, len(tokenizer.encode(prompts[0])) :]
        counts = torch.bincount(written, minlength=scores.shape[1])
        return scores - 2 * counts - 0.5 * (counts > 0)

    varied = complete(server, prompts[0], frequency_penalty=2, presence_penalty=0.5).choices[0].text
    assert texts[0] != varied == generate(prompts[0], 16, False, logits_processor=[penalize])[0]
    assert complete(server, "", max_tokens=1).usage.total_tokens == 2


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"type": "function"}]}, "`tools[0]` is"),
        ({"tools": [{"type": "function", "function": {"name": "a b"}}]}, "function.name` is"),
        ({"tool_choice": "required"}, "there are no `tools`"),
        ({"tool_choice": {"function": {"name": "x"}}}, "`x`, which is not in `tools`"),
        ({"functions": [{"name": "f"}]}, "`functions` is not supported"),
        ({"response_format": {"type": "yaml"}}, "`response_format` is"),
        ({"response_format": {"type": "json_schema"}}, "an object with a `schema`"),
        ({"top_logprobs": 2}, "needs `logprobs`"),
        ({"max_token": 5}, "`max_token` is not"),
        ({"temperature": 3}, "`temperature` is 3; expected a number from 0 to 2"),
        ({"max_tokens": "5"}, "`max_tokens` is '5'"),
        ({"n": 129}, "`n` is 129"),
        ({"stop": [1]}, "`stop` is [1]"),
        ({"logit_bias": {"99999": 1}}, "outside 0 to 49151"),
        ({"messages": []}, "not empty"),
        ({"messages": [{"role": "tool", "content": ""}]}, "`messages[0].tool_call_id` is"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "calls with an `id`"),
        ({"messages": [{"role": "user"}]}, "`messages[0].content` is None"),
        ({"messages": user([{"type": "image_url"}])}, "`image_url`"),
        ({"messages": user("\ud83d")}, "not valid JSON"),
        ({"path": "completions", "prompt": [-1], "messages": None}, "outside 0 to"),
        ({"path": "completions", "prompt": "a", "logprobs": 21, "messages": None}, "`logprobs`"),
        ({"path": "embeddings", "input": "a"}, "is served on /v1/chat/completions and"),
    ],
)
def test_what_cannot_be_honoured_is_refused(server, fields, cause):
    assert cause in complaint(post(server, stream=True, **fields), 400)


def test_what_changes_nothing_is_taken(server):
    neutral = {"tools": [], "tool_choice": "auto", "logprobs": False, "stop": None, "user": "u"}
    messages = [{"role": "developer", "content": "Be brief.", "name": "x"}, *user("Hi")]
    response = post(server, response_format={"type": "text"}, messages=messages, **neutral)
    assert response.json()["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize(("words", "most"), [(9000, None), (10**6, None), (1, 8190)])
def test_the_context_has_an_end(server, words, most):
    with pytest.raises(openai.BadRequestError, match="context length is 8192") as caught:
        chat(server, "word " * words, max_tokens=most)
    assert caught.value.code == "context_length_exceeded"


def test_the_models_are_listed_for_both_openai_and_kserve(server):
    assert [model.id for model in server.openai.models.list()] == [NAME]
    assert server.openai.models.retrieve(SMOL).id == NAME
    assert server.web.get(f"/v1/models/{NAME}").json()["ready"]
    with pytest.raises(openai.NotFoundError, match="`gpt-4`"):
        chat(server, "Hi", model="gpt-4")


def test_it_answers_the_other_dialects(server, generate):
    text = generate("One, two,", 4, chat=False)[0]
    body = {"inputs": "One, two,", "parameters": {"max_new_tokens": 4, "do_sample": False}}
    assert server.web.post("/invocations", json=body).json() == [
        {"generated_text": f"One, two,{text}"}
    ]
    body = {"prompt": "One, two,", "max_tokens": 4, "temperature": 0}
    assert server.web.post(f"/predictions/{NAME}", json=body).json()["choices"][0]["text"] == text
    answer = server.generate(NAME, body=json.dumps(body | {"stream": True})).json()["body"]
    assert answer.endswith("data: [DONE]\n\n")


def test_the_client_through_the_gateway_and_sagemakers_api(server, generate, tmp_path):
    env = {"ENV_AWS_ENDPOINTS_FILE": str(write(tmp_path / "routes", f"smol {NAME}\n"))}
    with Gateway(tmp_path, server, env=env | {"MODELPORT_API_KEYS": "key"}) as gateway:
        gateway.openai = client(gateway, "key")
        chunks = list(chat(gateway, FRANCE, model="smol", stream=True))
        assert [text_of(chunks)] == said(gateway, FRANCE, model="smol") == [generate(FRANCE, 12)[0]]
        assert (len(chunks) > 5, chunks[-1].choices[0].finish_reason) == (True, "stop")
        with pytest.raises(openai.BadRequestError, match="`audio` is not supported"):
            chat(gateway, FRANCE, model="smol", audio={"voice": "a"}, stream=True)


def test_a_worker_that_dies_ends_its_streams_with_an_error(server):
    stream = chat(server, STORY, max_tokens=8000, logit_bias={"2": -100}, stream=True)
    server.descendants()[-1].kill()
    with pytest.raises(openai.APIError, match="its worker died"):
        list(stream)
    assert "Paris" in said(server, FRANCE)[0]
