import subprocess
import sys
from threading import Thread

import pytest
import torch
from transformers import TextIteratorStreamer, pipeline

import _optimum_inc_hook
from optimum.intel.neural_compressor.checkpoint import manifest, narrowing
from tests.tiny import logits_of, tiny_tokenizer, token_ids

GREEDY = {"max_new_tokens": 12, "do_sample": False}
PLAIN_PROGRAM = """
import sys, torch
from transformers import AutoModelForCausalLM

float_folder, folder, threads = sys.argv[1:]
torch.set_num_threads(int(threads))
AutoModelForCausalLM.from_pretrained(float_folder)
assert "optimum" not in sys.modules
with torch.no_grad():
    torch.save(AutoModelForCausalLM.from_pretrained(folder)(torch.load("ids.pt")).logits, "logits.pt")
assert "peft" not in sys.modules
"""


@pytest.mark.slow
def test_a_program_that_never_imports_us_gets_our_kernels_for_our_folders_only(model, folder, float_folder, tmp_path):
    torch.save(token_ids(), tmp_path / "ids.pt")
    arguments = [float_folder, folder, str(torch.get_num_threads())]
    subprocess.run([sys.executable, "-c", PLAIN_PROGRAM, *arguments], cwd=tmp_path, check=True)
    assert torch.equal(torch.load(tmp_path / "logits.pt"), logits_of(model))


def test_the_hook_knows_the_keys_that_we_write():
    assert (manifest.OUR_KEY, narrowing.WIDTHS_KEY) == (_optimum_inc_hook.OUR_KEY, _optimum_inc_hook.WIDTHS_KEY)


def test_a_pipeline_answers_a_batch_of_chats_natively(model, folder, notices):
    chats = [[{"role": "user", "content": text}] for text in ("Hello", "Why is the sky blue?")]
    write = pipeline("text-generation", str(folder), device="cpu")
    write.tokenizer.padding_side = "left"
    for chat, (answer,) in zip(chats, write(chats, batch_size=2, return_tensors=True, **GREEDY), strict=True):
        ids = model.generate(**tiny_tokenizer().apply_chat_template(chat, return_tensors="pt"), **GREEDY)
        assert answer["generated_token_ids"][-12:] == ids[0, -12:].tolist()
    assert notices() == []


def test_text_streams_from_another_thread_natively(model, notices):
    tokenizer, ids = tiny_tokenizer(), token_ids(1, 4)
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60)
    (thread := Thread(target=model.generate, args=[ids], kwargs=GREEDY | {"streamer": streamer})).start()
    pieces = list(streamer)
    thread.join()
    assert len(pieces) > 12 and "".join(pieces) == tokenizer.decode(model.generate(ids, **GREEDY)[0, 4:])
    assert notices() == []


def test_stop_strings_stay_on_the_native_path(model, notices):
    tokenizer, ids = tiny_tokenizer(), token_ids(1, 4)
    new = model.generate(ids, **GREEDY)[0, 4:].tolist()
    last = next(index for index, token in enumerate(new) if tokenizer.decode(token).isascii())
    stopped = model.generate(ids, stop_strings=[tokenizer.decode(new[last])], tokenizer=tokenizer, **GREEDY)
    assert stopped[0, 4:].tolist() == new[: last + 1] != new and notices() == []
