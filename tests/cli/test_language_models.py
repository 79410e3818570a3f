"""`generate`, `plan --context` and `compile --decoder`, on a tiny random Llama whose tokens are bytes."""

import json
import os
import pty
import re
import shutil
import subprocess

import pytest
from conftest import BINARY, ROOT, command
from tenstow import Decoder

LLAMA = ROOT / "tests/models/decoders/llama-int4/model.onnx"
SPECIAL = ["<pad>", "<s>", "</s>"]
TEMPLATE = """{{ bos_token }}{% for message in messages %}
{{ message.role[0].upper() }}:{{ message.content }}
{% endfor %}
{% if add_generation_prompt %}A:{% endif %}
"""
FEW = ("--max-tokens", 12)


def tokenizer(byte_fallback=False):
    """A tokenizer in which each byte from 3 on is its own token, as GPT-2 or as SentencePiece spells it."""
    visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = iter(range(256, 512))
    letters = [chr(byte if byte in visible else next(spare)) for byte in range(256)]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    steps = {"pre_tokenizer": byte_level, "decoder": byte_level}
    if byte_fallback:
        letters, steps = [f"<0x{byte:02X}>" for byte in range(256)], {"decoder": {"type": "ByteFallback"}}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    start = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    vocabulary = {text: token for token, text in enumerate(SPECIAL + letters[3:])}
    return steps | {
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": byte_fallback},
        "added_tokens": [{"id": token, "content": text, **flags} for token, text in enumerate(SPECIAL)],
        "truncation": {"max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": start,
            "pair": start,
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
    }


def write(path, contents):
    """Writes text or JSON as an editor on Windows may."""
    text = contents if isinstance(contents, str) else json.dumps(contents, indent=1)
    path.write_text(text, "utf-8-sig", newline="\r\n")


@pytest.fixture
def folder(tmp_path):
    shutil.copy(LLAMA, tmp_path)
    write(tmp_path / "tokenizer.json", tokenizer())
    write(tmp_path / "tokenizer_config.json", {"bos_token": {"content": "<s>"}, "unk_token": None})
    return tmp_path


def likeliest(prompt, count=12, **options):
    """The greedy tokens after the start token and the bytes of `prompt`."""
    ids = [1, *prompt.encode()]
    decoder = Decoder(LLAMA, context=len(ids) + count, **options)
    tokens = [int(decoder.feed(ids).argmax())]
    while len(tokens) < count:
        tokens.append(int(decoder.feed(tokens[-1:]).argmax()))
    return tokens


def text_of(tokens):
    return bytes(token for token in tokens if token >= len(SPECIAL)).decode(errors="replace")


def chat(folder, lines, *flags):
    arguments = [BINARY, "generate", folder, "--json", *map(str, flags)]
    done = subprocess.run(arguments, input=lines, capture_output=True, text=True)
    return [json.loads(line) for line in done.stdout.split("\n")[:-1]], done


@pytest.mark.parametrize("prompt", ["- é日本 ", "<s>- é日本 "])
def test_without_a_template_the_text_is_continued_after_one_start_token(tenstow, folder, prompt):
    reply = tenstow.report("generate", folder, "--prompt", prompt, "--cache", "f32", *FEW)
    assert reply["text"] == text_of(likeliest("- é日本 ", cache="f32"))
    counts = [reply[key] for key in ("stop", "prompt_tokens", "generated_tokens", "context")]
    assert counts == ["max_tokens", 12, 12, 24] and reply["tokens_per_second"] > 0


@pytest.mark.parametrize(
    ("file", "contents"),
    [
        ("chat_template.jinja", TEMPLATE),
        ("tokenizer_config.json", TEMPLATE),
        ("tokenizer_config.json", [{"name": "tool_use", "template": "x"}, {"name": "default", "template": TEMPLATE}]),
    ],
    ids=["file", "text", "list"],
)
def test_a_template_makes_the_prompt(tenstow, folder, file, contents):
    write(folder / file, {"bos_token": "<s>", "chat_template": contents} if file.endswith("json") else contents)
    reply = tenstow.report("generate", folder, "--prompt", "Hi", *FEW)
    assert (reply["text"], reply["prompt_tokens"]) == (text_of(likeliest("U:Hi\nA:")), 8)


@pytest.mark.parametrize("file", ["genai_config", "generation_config", "config", "tokenizer_config"])
def test_any_configuration_may_name_the_end_token(tenstow, folder, file):
    tokens = likeliest("Hello")
    end = max(set(tokens), key=tokens.index)
    contents = {
        "genai_config": {"model": {"eos_token_id": [999, end]}},
        "tokenizer_config": {"eos_token": list(tokenizer()["model"]["vocab"])[end]},
    }
    write(folder / f"{file}.json", contents.get(file, {"eos_token_id": end, "limit": float("inf")}))
    reply = tenstow.report("generate", folder, "--prompt", "Hello", *FEW)
    assert (reply["text"], reply["stop"]) == (text_of(tokens[: tokens.index(end)]), "end")


def test_a_seed_repeats_and_the_text_cannot_steer_a_terminal(tenstow, folder):
    flags = ("generate", folder, "--prompt", "a", "--temperature", 5, "--top-p", 0.95, "--max-tokens", 100, "--seed")
    first, again, other = (tenstow.report(*flags, seed)["text"] for seed in (1, 1, 2))
    control = r"[\x00-\x08\x0b-\x1f\x7f-\x9f]"
    assert first == again != other and re.search(control, first)
    done = command(*flags, 1)
    escaped = re.sub(control, lambda found: r"\r" if found[0] == "\r" else f"\\u{{{ord(found[0]):x}}}", first)
    assert done.stdout == escaped.removesuffix("\n") + "\n"
    rate = r"tokens at [\d.]+ tokens/s"
    assert re.search(rf"read 2 {rate}, wrote 100 {rate}; cpu: peak memory \d", done.stderr)
    assert tenstow.report(*flags[:6], "--top-p", 0, *FEW)["text"] == text_of(likeliest("a"))

    # This decoder gives up on a whole run of bytes for one that is not UTF-8.
    write(folder / "tokenizer.json", tokenizer(byte_fallback=True))
    reply = tenstow.report(*flags, 1)
    assert reply["generated_tokens"] == 100 and "\ufffd" in reply["text"]


def test_a_chat_reuses_its_cache_and_then_forgets_its_start(folder):
    write(folder / "chat_template.jinja", TEMPLATE)
    replies, done = chat(folder, "\ufeffHi\r\n\r\nMore\r\n" + "x" * 90 + "\n", "--context", 120, *FEW)
    first, second, third = replies
    assert first["text"] == text_of(likeliest("U:Hi\nA:"))
    assert second["prompt_tokens"] == 1 + len(f"U:Hi\nA:{first['text']}\nU:More\nA:".encode())
    assert first["reused_tokens"] == 0 and 8 <= second["reused_tokens"] < 20
    assert (third["prompt_tokens"], third["reused_tokens"]) == (96, 3)
    assert done.returncode == 0 and done.stderr.count("forgets the start") == 1


def test_a_full_context_says_so(tenstow, folder):
    [reply], done = chat(folder, "Hello\nToo long a line\n", "--context", 8)
    assert (reply["stop"], reply["text"]) == ("context", text_of(likeliest("Hello", 3)))
    assert "context of 8 is full" in done.stderr and done.returncode == 1
    assert done.stderr.endswith("error: the prompt has 16 tokens, but the context holds 8\n")
    assert "the context holds 256" in tenstow.refusal("generate", folder, "--prompt", "x" * 300)


def test_at_a_terminal_a_line_that_is_too_long_does_not_end_the_chat(folder):
    ours, theirs = pty.openpty()
    os.write(ours, b"Too long a line\nHello\n\x04")
    arguments = [BINARY, "generate", folder, "--json", "--context", "8"]
    done = subprocess.run(arguments, stdin=theirs, capture_output=True, text=True, timeout=60)
    os.close(ours)
    os.close(theirs)
    assert done.returncode == 0 and "> note: the prompt has 16 tokens" in done.stderr
    assert json.loads(done.stdout)["text"] == text_of(likeliest("Hello", 3))


def test_hugging_faces_layout_and_a_compiled_decoder(tenstow, folder):
    (folder / "onnx").mkdir()
    (folder / "model.onnx").rename(folder / "onnx/model_q4.onnx")
    flags, expected = ("--prompt", "Hello", *FEW), text_of(likeliest("Hello", cache="int8"))
    assert tenstow.report("generate", folder, "--cache", "int8", *flags)["text"] == expected
    tenstow.report("compile", folder, "--decoder", "--cache", "int8", "-o", folder / "onnx/model.stow")
    assert re.search(r"several models.*\n.*model.stow\n.*model_q4.onnx\n$", tenstow.refusal("generate", folder, *flags))
    assert tenstow.report("generate", "model.stow", *flags, cwd=folder / "onnx")["text"] == expected
    write(folder / "genai_config.json", {"model": {"decoder": {"filename": "onnx/model.stow"}}})
    assert tenstow.report("plan", folder, "--context", 200)["cache"] == "int8"


@pytest.mark.parametrize(
    ("file", "contents", "message"),
    [
        ("tokenizer.json", None, "there is no"),
        ("tokenizer.json", "", "not a valid tokenizer"),
        ("tokenizer.json", '{"decoder": {"type": ', "not a valid tokenizer"),
        ("config.json", "{", "not valid JSON"),
        ("tokenizer_config.json", {"chat_template": 3}, "must be text"),
        ("chat_template.jinja", "{% for %}", "invalid chat template"),
        ("chat_template.jinja", "{{ raise_exception('no \x1b chat') }}", r"no \u{1b} chat"),
    ],
)
def test_a_broken_file_is_named(tenstow, folder, file, contents, message):
    (folder / file).unlink() if contents is None else write(folder / file, contents)
    refusal = tenstow.refusal("generate", folder, "--prompt", "Hi")
    assert str(folder / file) in refusal and message in refusal and refusal.count("\n") == 1


def test_wrong_arguments(tenstow, folder):
    assert "the prompt is empty" in tenstow.refusal("generate", folder, "--prompt", " ")
    assert "absent" in tenstow.refusal("generate", folder / "absent", "--prompt", "Hi")
    assert "decoder" in tenstow.refusal("plan", ROOT / "examples/digits", "--context", 8)
    for name, *flags in [
        ("generate", "--temperature", -1),
        ("generate", "--temperature", "nan"),
        ("generate", "--top-p", 1.5),
        ("generate", "--max-tokens", 0),
        ("generate", "--cache", "f8"),
        ("plan", "--context", 0),
        ("plan", "--context", 8, "--shape", "input_ids=1x1"),
        ("plan", "--cache", "f16"),
        ("compile", "--cache", "f16", "-o", folder / "model.stow"),
    ]:
        done = command(name, folder, *flags)
        assert done.returncode == 2 and flags[0] in done.stderr


def test_the_plan_of_a_context_is_what_generating_takes(tenstow, folder):
    plan = tenstow.report("plan", folder, "--context", 200, "--html", folder / "plan.html")
    assert [plan[key] for key in ("context", "cache", "fits", "longest_context")] == [200, "f16", True, None]
    # Keys and values, in two layers of two heads of 16.
    assert plan["cache_bytes"] == 200 * 2 * 2 * 2 * 16 * 2 and "KV cache" in (folder / "plan.html").read_text()
    reply = tenstow.report("generate", folder, "--context", 200, "--prompt", "x" * 190)
    assert reply["devices"][0]["peak_bytes"] == plan["devices"][0]["peak_bytes"]
    text = command("plan", folder, "--context", 1000, "--cache", "f32").stdout
    assert "256 tokens, the most that the model has" in text and re.search(r"KV cache +128.0 KiB", text)
    refusal = tenstow.refusal("plan", folder)
    assert "--context" in refusal and "past_key_values" not in refusal
    assert re.search(r"missing\n.*--context", tenstow.refusal("plan", folder, "--shape", "input_ids=1x1"))


def test_under_a_limit_the_plan_gives_the_longest_context(tenstow, folder):
    limit = ("--memory-limit", tenstow.report("plan", folder, "--context", 100)["devices"][0]["minimum_limit_bytes"])
    plan = tenstow.report("plan", folder, "--context", 256, *limit)
    longest = plan["longest_context"]
    assert not plan["fits"] and 100 <= longest < 256
    text = command("plan", folder, "--context", 256, *limit).stdout
    assert text.startswith(f"A context of 256 tokens does not fit; the longest that does is {longest}.")
    assert tenstow.report("plan", folder, "--context", 1, "--memory-limit", 100)["longest_context"] == 0

    generate = ("generate", folder, "--prompt", "Hi", *limit)
    assert tenstow.report(*generate, "--context", longest, *FEW)["devices"][0]["peak_bytes"] <= limit[1]
    assert len(tenstow.refusal(*generate, "--context", longest + 1)) < 400
    assert tenstow.report(*generate)["context"] == 3 + (longest - 3) // 2
