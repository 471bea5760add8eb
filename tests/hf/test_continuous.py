"""`generate_batch` and `transformers serve` give `sdpa`'s tokens. `make test-oldest` runs this."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import pytest
import transformers

from tests.models import examples, save_with_tokenizer, tensor, tiny
from varattn.hf.attention.layer import attention

PROMPTS, NEW_TOKENS = examples([11, 1, 40, 3, 7]), 9
# A batch holds too few tokens for the longest prompt, so its prefill comes in chunks.
SMALL = {"num_blocks": 32, "max_batch_tokens": 24, "use_cuda_graph": False}


def batched(model):
    how = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
    limits = transformers.ContinuousBatchingConfig(**SMALL)
    results = model.generate_batch(PROMPTS, how, limits, progress_bar=False)
    return [result.generated_tokens for result in results.values()]


def one_at_a_time(model, prompts=PROMPTS):
    how = {"max_new_tokens": NEW_TOKENS, "do_sample": False}
    return [model.generate(tensor([x]), **how)[0, len(x) :].tolist() for x in prompts]


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2"])
def test_generate_batch(family, kernel_calls):
    model = tiny(family, "varattn")
    got = batched(model)
    assert any(len(x.args[0].k) > len(x.args[0].q) for x in kernel_calls.call_args_list)
    assert model.config._attn_implementation == "varattn"
    assert got == one_at_a_time(tiny(family, "sdpa"))
    assert got == batched(tiny(family, "sdpa"))


def test_a_softcap():
    how = {"head_dim": 8, "sliding_window": 6, "attn_logit_softcapping": 1.5}
    assert batched(tiny("gemma2", "varattn", **how)) == one_at_a_time(tiny("gemma2", **how))


def test_a_mask_that_is_not_causal_is_refused():
    x = tensor([[[[1.0] * 8] * 2]])
    with pytest.raises(NotImplementedError, match="only causal masks"):
        attention(None, x, x, x, None, is_causal=False, write_index=[])


@contextlib.contextmanager
def serving(folder, log, *flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", folder, *flags]
    command += ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu", "--dtype", "float32"]
    with log.open("w") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
    try:
        while socket.socket().connect_ex(("127.0.0.1", port)):
            assert server.poll() is None, log.read_text()
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_the_server_with_no_import_of_varattn(tmp_path):
    folder, prompt = save_with_tokenizer(tmp_path / "model"), "what is 12+30?"
    flags = ["--attn-implementation", "varattn", "--continuous-batching"]
    flags += ["--cb-num-blocks", "8", "--cb-max-batch-tokens", "64"]
    body = {"model": folder, "prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 0}
    with serving(folder, tmp_path / "log", *flags) as address:
        request = urllib.request.Request(
            f"{address}/v1/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            text = json.load(reply)["choices"][0]["text"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    (want,) = one_at_a_time(tiny("llama", "sdpa", eos_token_id=1), [tokenizer.encode(prompt)])
    assert text.replace(" ", "") == tokenizer.decode(want, skip_special_tokens=True).replace(
        " ", ""
    )
    assert text.strip()
