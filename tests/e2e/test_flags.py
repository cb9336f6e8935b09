"""vLLM's flags, in its spellings: each is honoured, moot or refused. None is ignored."""

import json
import re
import shlex

import pytest

from harness.program import Server, misuse, refusal, without_effect
from harness.steering import save_endless_model
from harness.watching import samples

MOOT = """
    --trust-remote-code; --swap-space 4; --cpu-offload-gb 0; --enable-chunked-prefill;
    --enforce-eager; --compilation-config {}; --attention-backend FLASH_ATTN;
    --mm-processor-cache-type shm; --mm-encoder-tp-mode data; --interleave-mm-strings;
    --enable-prompt-tokens-details;
    --data-parallel-size-local 2; --enable-expert-parallel; --distributed-executor-backend ray;
    --master-addr 127.0.0.1; --master-port 29501; --disable-log-requests
"""
HONOURED = """
    --root-path /llm --api-key one two --allowed-origins [] --served-model-name a b
    --revision main --load-format auto --hf-overrides {} --dtype half --max-model-len 256
    --gpu-memory-utilization 0.9 --kv-cache-memory-bytes 1M --kv-cache-dtype auto --block-size 32
    --max-num-seqs 4 --max-num-batched-tokens 64 --enable-prefix-caching
    --scheduling-policy priority --stream-interval 2 --seed 0 --max-logprobs 5
    --logprobs-mode raw_logits --generation-config vllm --override-generation-config {}
    --chat-template {{1}} --default-chat-template-kwargs {} --enable-auto-tool-choice
    --tool-call-parser hermes --reasoning-parser qwen3 --structured-outputs-config {}
    --additional-config {} --enable-force-include-usage --enable-log-requests --disable-log-stats
    --limit-mm-per-prompt {"image":0} --mm-processor-kwargs {} --language-model-only
    --allowed-local-media-path . --allowed-media-domains a.example b.example
    --media-io-kwargs {} --mm-processor-cache-gb 0 --tensor-parallel-size 4
    --pipeline-parallel-size 2 --nnodes 1 --node-rank 0 --distributed-timeout-seconds 9
"""
# The published recipe for four DGX Sparks, less its model and its address.
DGX_SPARK = """
    --tool-call-parser qwen3_coder --reasoning-parser qwen3 --enable-auto-tool-choice
    --tensor-parallel-size 4 --distributed-executor-backend ray --kv-cache-dtype fp8
    --gpu-memory-utilization 0.78 --max-model-len 32768 --max-num-batched-tokens 8192
    --enable-prefix-caching --trust-remote-code
"""


def length_of(server):
    return server.get("/v1/models").json()["data"][0]["max_model_len"]


def test_each_moot_flag_says_so_once_and_changes_nothing(tiny_checkpoint):
    flags = [flag.split() for flag in MOOT.split(";")]
    with Server(tiny_checkpoint) as plain, Server(tiny_checkpoint, *sum(flags, [])) as server:
        assert without_effect(server.log) == sorted(
            [*without_effect(plain.log), *(f[0] for f in flags)]
        )
        assert server.log.count("no effect here: --") == 1
        assert server.complete("hello", logprobs=3) == plain.complete("hello", logprobs=3)


def test_honoured_flags_go_together_and_none_is_called_moot(tiny_checkpoint):
    with Server(tiny_checkpoint, *HONOURED.split()) as server:
        assert [name for name in without_effect(server.log) if name.startswith("-")] == []


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--distributed-executor-backend spark", "--distributed-executor-backend must be one of"),
        ("--kv-transfer-config.kv_role kv_both", "--kv-transfer-config needs --kv-cache-dir"),
        ("--middleware a.b", "--middleware is refused: .*Python"),
        ("--calculate-kv-scales", "--calculate-kv-scales is refused"),
        ("--tokenizer-mode mistral", "--tokenizer-mode .*mistral"),
        ("--tool-call-parser jamba", "--tool-call-parser .*hermes"),
        ("-tp 0", "--tensor-parallel-size must be"),
        ("--block-size 24", "--block-size must divide"),
        ("--gpu-memory-utilization 90", "--gpu-memory-utilization must be .*at most 1"),
        ("--hf-overrides [1]", "--hf-overrides .*object"),
        ("--hf-overrides {'a':1}", "--hf-overrides .*not valid JSON"),
        ("--allowed-origins *", "--allowed-origins .*not valid JSON"),
        ("--port.a 1", "--port takes no keys"),
        ("--hf-overrides. 1", "is not a key"),
        ("--api-key=", "--api-key must not be empty"),
        ("--ssl-keyfile key.pem", "need --ssl-certfile"),
        ("--ssl-certfile a.pem --ssl-cert-reqs 2", "needs --ssl-ca-certs"),
        ("--max-num 4", "could be any of .*--max-num-batched-tokens.*--max-num-seqs"),
        ("--max-modle-len 4", r"did you mean --max-model-len\?"),
        ("--tensor_paralel_size=4", r"did you mean --tensor-parallel-size\?"),
        ("--no-enable-prefix-cache", r"did you mean --no-enable-prefix-caching\?"),
        ("--zzzzzzzzzzzz", r"no flag --z+ \(see"),
        ("--additional-config.override_neuron_confg.seq_len 9", "override_neuron_confg"),
        ("--additional-config.override_neuron_config.seq_lem 9", r"did you mean seq_len\?"),
        ("--override-neuron-config.is_medusa true", "is_medusa.* is refused"),
    ],
)
def test_a_refusal_gives_the_flag_and_the_reason(flags, words):
    assert re.search(words, misuse(*flags.split()))


def test_a_flag_is_not_taken_as_the_value_of_the_one_before():
    # As when a script's variable is not set.
    assert "--root-path needs a value" in misuse("--root-path", "--api-key=secret")


def test_short_names_prefixes_and_negations(tiny_checkpoint):
    flags = "-tp 2 -pp=2 -dp 2 -ep -n 1 -O3 --no-enforce_eager --no-headless --max-model-l 99"
    with Server(tiny_checkpoint, *flags.split()) as server:
        assert length_of(server) == 99
        assert "4 ranks in 2 stages" in server.log
        assert [name for name in without_effect(server.log) if name.startswith("-")] == [
            "--compilation-config",
            "--enable-expert-parallel",
            "--no-enforce-eager",
        ]


def test_the_last_of_a_repeated_flag_counts_with_a_warning(tiny_checkpoint):
    flags = "--served-model-name a b --served-model-name c d"
    flags += " --enable-prefix-caching --no-enable-prefix-caching"
    with Server(tiny_checkpoint, *flags.split()) as server:
        assert [card.id for card in server.client().models.list()] == ["c", "d"]
        (info,) = (sample for sample in samples(server) if "config_info" in sample.name)
        assert info.labels["enable_prefix_caching"] == "False"
        repeated = re.findall(r"warning (\S+) is given more than once", server.log)
        assert repeated == ["--served-model-name", "--enable-prefix-caching"]


def test_dotted_keys_build_json_and_replace_the_whole_form(tiny_checkpoint):
    dotted = """
        --default_chat_template_kwargs '{"x": {"gone": 1}}'
        --default_chat_template_kwargs.x.under_score false --default-chat-template-kwargs.x.a.b=1.5
        --default-chat-template-kwargs.x.size 2K --default-chat-template-kwargs.x.text a-b=c
        --default-chat-template-kwargs.x.list+ p,q --default-chat-template-kwargs.x.list+ r
    """
    flags = ["--chat-template", "{{ x | tojson }}", *shlex.split(dotted)]
    with Server(tiny_checkpoint, *flags) as server:
        tokens = server.call("/tokenize", messages=[{"role": "user", "content": ""}])["tokens"]
        assert json.loads(server.call("/detokenize", tokens=tokens)["prompt"]) == {
            "under_score": False,
            "a": {"b": 1.5},
            "size": 2048,
            "text": "a-b=c",
            "list": ["p", "q", "r"],
        }


def test_the_dgx_spark_command_line_works_as_typed(tiny_checkpoint, tmp_path):
    model = [save_endless_model(tmp_path), "--load-format", "dummy", "--tokenizer", tiny_checkpoint]
    env = {"VLLM_MARLIN_USE_ATOMIC_ADD": 1, "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    with Server(*model, *DGX_SPARK.split(), env=env) as server:
        assert length_of(server) == 32768
        assert len(server.complete("hello", ignore_eos=True)["token_ids"]) == 16
        moot = {"--distributed-executor-backend", "--trust-remote-code"}
        assert moot | env.keys() <= set(without_effect(server.log))


def test_override_neuron_config_wins_over_the_flags(tiny_checkpoint):
    neuron = {"seq_len": 40, "torch_dtype": "float32", "tp_degree": 32, "is_medusa": False}
    neuron |= {"text_neuron_config": {"context_encoding_buckets": [16, 32]}}
    config = json.dumps({"override_neuron_config": neuron, "max_prompt_length": 10})
    with Server(tiny_checkpoint, "--additional-config", config, "--max-model-len", 99) as server:
        assert length_of(server) == 40
        assert "(qwen3, float32)" in server.log
        assert ", 32 ranks" in server.log
        assert "--context-encoding-buckets" in without_effect(server.log)
        replies = [server.post("/v1/completions", {"prompt": [5] * size}) for size in (10, 11)]
        assert [reply.status_code for reply in replies] == [200, 400]


def test_variables_are_honoured_or_called_moot_without_their_values(tiny_checkpoint):
    moot = {"VLLM_PORT": 1, "VLLM_USE_V1": 1, "NCCL_SOCKET_IFNAME": "lo", "VLLM_NEW": "s3cret"}
    honoured = {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": 1, "VLLM_CPU_KVCACHE_SPACE": 1}
    passed_on = {"NEURON_CC_FLAGS": "-O1"}
    env = moot | honoured | passed_on
    with Server(tiny_checkpoint, "--max-model-len", 2000, env=env) as server:
        assert set(re.findall(r"(\S+) \(only an accelerator", server.log)) == passed_on.keys()
        assert set(without_effect(server.log)) & (moot | honoured).keys() == moot.keys()
        assert "s3cret" not in server.log
        assert length_of(server) == 2000
        assert re.search(r"cache may grow to (1\.00 GiB|102\d\.\d MiB)", server.log)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("VLLM_USE_MODELSCOPE", "True"),
        ("VLLM_LOGGING_LEVEL", "loud"),
        ("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", "soon"),
    ],
)
def test_a_variable_that_cannot_be_honoured_is_named(tiny_checkpoint, name, value):
    assert f"error {name} " in refusal(tiny_checkpoint, env={name: value})


def test_the_logging_level_comes_from_the_flag_and_else_from_the_variable(tmp_path):
    env = {"VLLM_LOGGING_LEVEL": "WARNING"}
    assert "no effect" not in refusal(tmp_path, "--enforce-eager", env=env)
    assert "no effect" in refusal(tmp_path, "--enforce-eager", "--log-level", "info", env=env)
