"""Published packages, used as their manuals show. `cases.py NAME FILE` runs one, and writes its answers.

What is exported or synthesised stays in the working folder, so both runtimes get the same.
"""

import functools
import hashlib
import importlib.metadata
import io
import json
import os
import pickle
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

Answers = dict[str, Any]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A cat sat.", "The weather is lovely today, so we walk to the harbour.", "Tensors need memory."]
SPOKEN = "The weather is lovely today, so we walk to the river."


@dataclass
class Case:
    run: Callable[[], Answers]
    package: str
    tolerance: float = 1e-4
    environment: dict[str, str] = field(default_factory=dict)
    # The variable that gives it Tenstow's C library. A case that has none gets the Python swap.
    library: str | None = None


CASES: dict[str, Case] = {}


def case(package: str, **settings: Any) -> Callable[[Callable[[], Answers]], Callable[[], Answers]]:
    def add(run: Callable[[], Answers]) -> Callable[[], Answers]:
        CASES[run.__name__] = Case(run, package, **settings)
        return run

    return add


def exported(model: str, task: str) -> Path:
    from optimum.exporters.onnx import main_export

    folder = Path(model.partition("/")[2])
    if not folder.exists():
        main_export(model, output=f"{folder}.part", task=task, library_name="transformers", do_validation=False)
        Path(f"{folder}.part").rename(folder)
    return folder


def piper_speech() -> np.ndarray:
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", name + end) for end in ("", ".json")))
    [chunk] = voice.synthesize(SPOKEN, SynthesisConfig(noise_scale=0, noise_w_scale=0))
    return chunk.audio_float_array


def speech() -> np.ndarray:
    """A sentence between two silences, at 16 kHz."""
    from scipy.signal import resample_poly

    if not Path("speech.npy").exists():
        np.save("speech.npy", np.pad(resample_poly(piper_speech(), 320, 441), 16000))
    return np.load("speech.npy")


def kokoro_voice() -> np.ndarray:
    """A style for each length of text, from the package that Kokoro's makers publish for JavaScript."""
    if not Path("kokoro-js-1.2.1.tgz").exists():
        subprocess.run(["npm", "pack", "kokoro-js@1.2.1"], check=True)
    with tarfile.open("kokoro-js-1.2.1.tgz") as archive:
        return np.frombuffer(archive.extractfile("package/voices/af_heart.bin").read(), "<f4").reshape(-1, 1, 256)


def whisper() -> Any:
    import onnx_asr

    return onnx_asr.load_model("whisper", exported("openai/whisper-tiny", "automatic-speech-recognition-with-past"))


def png(image: Any) -> bytes:
    image.save(file := io.BytesIO(), "png")
    return file.getvalue()


def lettering(text: str) -> Any:
    from PIL import Image, ImageDraw, ImageFont

    image = Image.new("RGB", (28 * len(text) + 20, 60), "white")
    ImageDraw.Draw(image).text((10, 5), text, "black", ImageFont.load_default(42))
    return image


@case("sentence-transformers")
def sentence_transformers() -> Answers:
    from sentence_transformers import CrossEncoder, SentenceTransformer

    ranker = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", backend="onnx")
    return {
        "embeddings": SentenceTransformer(MINILM, backend="onnx").encode(TEXTS, batch_size=2),
        "scores": ranker.predict([("Where do we go?", text) for text in TEXTS]),
    }


@case("optimum-onnx")
def optimum_features() -> Answers:
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    folder, found = exported(MINILM, "feature-extraction"), {}
    tokenize = functools.partial(AutoTokenizer.from_pretrained(folder), padding=True, return_tensors="pt")
    for binds in False, True:
        model = ORTModelForFeatureExtraction.from_pretrained(folder, use_io_binding=binds)
        for count in 3, 1:
            found[f"{count} texts, {binds=}"] = model(**tokenize(TEXTS[:count])).last_hidden_state.numpy()
    return found


def generate(kind: Any, folder: Path, prompts: list[str], padding_side: str) -> Answers:
    """Greedy text for a batch, and a beam search, with and without I/O binding."""
    from transformers import AutoTokenizer

    tokenizer, found = AutoTokenizer.from_pretrained(folder, padding_side=padding_side), {}
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    for binds in False, True:
        model = kind.from_pretrained(folder, use_io_binding=binds)
        for texts, beams in (prompts, 1), (prompts[:1], 3):
            inputs = tokenizer(texts, padding=True, return_tensors="pt")
            options = {"max_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}
            result = model.generate(**inputs, num_beams=beams, **options)
            found[f"text, {beams=}, {binds=}"] = tokenizer.batch_decode(result.sequences)
            found[f"logits, {beams=}, {binds=}"] = np.stack(result.logits)
    return found


@case("optimum-onnx")
def optimum_causal_lm() -> Answers:
    from optimum.onnxruntime import ORTModelForCausalLM

    return generate(ORTModelForCausalLM, exported("distilbert/distilgpt2", "text-generation-with-past"), TEXTS, "left")


@case("optimum-onnx")
def optimum_seq2seq() -> Answers:
    from optimum.onnxruntime import ORTModelForSeq2SeqLM

    folder = exported("google-t5/t5-small", "text2text-generation-with-past")
    return generate(ORTModelForSeq2SeqLM, folder, [f"translate English to German: {text}" for text in TEXTS], "right")


@case("optimum-onnx", tolerance=0.15)
def optimum_quantizer() -> Answers:
    """One activation that rounds the other way can move the result by as much as quantising does."""
    from optimum.onnxruntime import AutoQuantizationConfig, ORTModelForFeatureExtraction, ORTQuantizer
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory() as folder:
        # The exported file lasts only as long as this model does.
        original = ORTModelForFeatureExtraction.from_pretrained(MINILM, export=True)
        quantizer = ORTQuantizer.from_pretrained(original)
        quantizer.quantize(AutoQuantizationConfig.avx2(is_static=False, reduce_range=True), folder)
        model = ORTModelForFeatureExtraction.from_pretrained(folder, file_name="model_quantized.onnx")
        digest = hashlib.sha256(model.path.read_bytes()).hexdigest()
    inputs = AutoTokenizer.from_pretrained(MINILM)(TEXTS[1], return_tensors="np")
    return {"file": digest, "embedding": model(**inputs).last_hidden_state.mean(axis=1)}


@case("onnxruntime")
def transformers_optimizer() -> Answers:
    import onnxruntime
    from onnxruntime.transformers import optimizer

    model = optimizer.optimize_model(str(exported(MINILM, "feature-extraction") / "model.onnx"), opt_level=1).model
    session, ids = onnxruntime.InferenceSession(model.SerializeToString()), np.arange(1000, 1024).reshape(2, 12)
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    return {"operators": [node.op_type for node in model.graph.node], "states": session.run(None, inputs)[0]}


@case("fastembed", environment={"TENSTOW_MEMORY_LIMIT": "32MiB"})
def fastembed() -> Answers:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384)
    model = TextEmbedding(name, cache_dir="fastembed")
    embeddings = list(model.embed(TEXTS * 4))
    if device := getattr(model.model.model, "device", None):
        assert 0 < device.memory().peak_bytes <= device.memory().limit_bytes == 32 << 20
    return {"embeddings": embeddings, "in two processes": list(model.embed(TEXTS * 2, batch_size=2, parallel=2))}


@case("chromadb")
def chromadb() -> Answers:
    from chromadb.utils.embedding_functions import ONNXMiniLM_L6_V2

    class Embedder(ONNXMiniLM_L6_V2):
        DOWNLOAD_PATH, EXTRACTED_FOLDER_NAME = Path(), exported(MINILM, "feature-extraction").name

    return {"embeddings": Embedder()(TEXTS)}


@case("kokoro-onnx", tolerance=0.1)
def kokoro() -> Answers:
    """The model quantises as it runs, and takes the phase of what is only rounding. So this compares what is heard."""
    from huggingface_hub import hf_hub_download
    from kokoro_onnx import Kokoro
    from scipy.signal import welch

    model = hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model_quantized.onnx")
    with tempfile.NamedTemporaryFile(suffix=".npz") as voices:
        np.savez(voices.name, heart=kokoro_voice())
        audio, rate = Kokoro(model, voices.name).create(SPOKEN, "heart", trim=False)
    words = whisper().recognize(audio, sample_rate=rate)
    assert words == SPOKEN, words
    return {"words": words, "seconds": len(audio) / rate, "spectrum": np.sqrt(welch(audio, nperseg=64)[1])}


@case("piper-tts", tolerance=1e-3)
def piper() -> Answers:
    return {"audio": piper_speech()}


@case("onnx-asr")
def onnx_asr() -> Answers:
    model, audio = whisper(), speech()
    return {"words": model.recognize(audio), "resampled": model.recognize(audio[::2].copy(), sample_rate=8000)}


@case("silero-vad")
def silero_vad() -> Answers:
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model, audio = load_silero_vad(onnx=True), torch.from_numpy(speech())
    spans = [[span["start"], span["end"]] for span in get_speech_timestamps(audio, model)]
    return {"spans": spans, "chances": model.audio_forward(audio[::2], 8000).numpy()}


@case("faster-whisper")
def faster_whisper_vad() -> Answers:
    from faster_whisper.vad import get_speech_timestamps, get_vad_model

    spans = [[span["start"], span["end"]] for span in get_speech_timestamps(speech())]
    return {"spans": spans, "chances": get_vad_model()(speech()[: 512 * 100])}


@case("nudenet")
def nudenet() -> Answers:
    from nudenet import NudeDetector
    from skimage.data import astronaut

    found = NudeDetector().detect(astronaut()[:, :, ::-1].copy())
    return {key: [each[key] for each in found] for key in ("class", "score", "box")}


@case("ddddocr")
def ddddocr() -> Answers:
    from ddddocr import DdddOcr
    from PIL import Image
    from skimage.data import page

    images = [png(lettering(text)) for text in ("k7mp", "3w8xa5")]
    return {
        "text": [DdddOcr(beta=beta, show_ad=False).classification(image) for beta in (False, True) for image in images],
        "boxes": DdddOcr(det=True, ocr=False, show_ad=False).detection(
            png(Image.fromarray(page()[:100, :200]).convert("RGB"))
        ),
    }


@case("rapidocr", tolerance=1e-3)
def rapidocr() -> Answers:
    from rapidocr import RapidOCR
    from skimage.data import page

    result = RapidOCR()(page())
    return {"text": result.txts, "boxes": result.boxes, "scores": result.scores}


@case("magika")
def magika() -> Answers:
    from magika import Magika

    samples = [png(lettering("text")), Path(io.__file__).read_bytes(), " ".join(TEXTS * 9).encode()]
    results = list(map(Magika().identify_bytes, samples))
    return {"kinds": [str(result.output.label) for result in results], "scores": [result.score for result in results]}


@case("sherpa-onnx", library="LD_PRELOAD")
def sherpa_onnx_vad() -> Answers:
    import sherpa_onnx

    model = importlib.metadata.distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx")
    config = sherpa_onnx.VadModelConfig(sherpa_onnx.SileroVadModelConfig(str(model)), sample_rate=16000)
    detector, audio, spans = sherpa_onnx.VoiceActivityDetector(config, 30), np.tile(speech(), 3), []
    for start in range(0, len(audio), 512):
        detector.accept_waveform(audio[start : start + 512])
    detector.flush()
    while not detector.empty():
        spans.append([detector.front.start, len(detector.front.samples)])
        detector.pop()
    return {"spans": spans}


def minilm_file() -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


@case("onnxruntime", library="ORT_DYLIB_PATH")
def ort_crate() -> Answers:
    wheel = importlib.metadata.distribution("onnxruntime")
    theirs = {"ORT_DYLIB_PATH": str(wheel.locate_file(f"onnxruntime/capi/libonnxruntime.so.{wheel.version}"))}
    manifest = Path(__file__).with_name("ort_crate") / "Cargo.toml"
    run = ["cargo", "run", "--quiet", "--locked", "--manifest-path", manifest, "--target-dir", "ort_crate"]
    printed = subprocess.check_output([*run, "--example", "minilm", minilm_file()], env=theirs | dict(os.environ))
    return dict(zip(["plain", "bound"], map(json.loads, printed.splitlines()), strict=True))


NODE_PROGRAM = """
const ort = require("onnxruntime-node");
const tensor = (values) => new ort.Tensor("int64", BigInt64Array.from(values, BigInt), [1, values.length]);
const [input_ids, attention_mask, token_type_ids] = [[101, 1037, 4937, 102], [1, 1, 1, 1], [0, 0, 0, 0]].map(tensor);
ort.InferenceSession.create(process.argv[1])
  .then((session) => session.run({ input_ids, attention_mask, token_type_ids }))
  .then((outputs) => console.log(JSON.stringify([...outputs.last_hidden_state.data])));
"""


@case("onnxruntime", library="LD_PRELOAD")
def onnxruntime_node() -> Answers:
    if not Path("node/node_modules").exists():
        subprocess.run(["npm", "install", "--prefix=node", "--ignore-scripts", "onnxruntime-node@1.31.1"], check=True)
    return {"states": json.loads(subprocess.check_output(["node", "-e", NODE_PROGRAM, minilm_file()], cwd="node"))}


if __name__ == "__main__":
    Path(sys.argv[2]).write_bytes(pickle.dumps(CASES[sys.argv[1]].run()))
