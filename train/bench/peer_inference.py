"""Inference peers: transformers, CTranslate2 and ONNX Runtime, on all cores."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from train.bench import shapes
from train.bench.worker import Workload, repeated
from train.data.vocabulary import fetch_tokenizer
from transformer.runtime import usable_cores


def _torch_model(kind: str, name: str) -> Any:
    import torch
    import transformers

    torch.set_num_threads(usable_cores())
    model = getattr(transformers, kind).from_pretrained(
        name, dtype=torch.float32, attn_implementation="sdpa", use_safetensors=True
    )
    return model.eval().to("cuda" if torch.cuda.is_available() else "cpu")


def decode_transformers(name: str, folder: str, beams: int, has_encoder: bool) -> Workload:
    import torch
    import transformers

    model = _torch_model("AutoModelForSeq2SeqLM" if has_encoder else "AutoModelForCausalLM", name)
    # Neither an end token nor the folder's own rules: every contender writes the same number of tokens.
    start = model.generation_config.decoder_start_token_id
    model.generation_config = transformers.GenerationConfig(decoder_start_token_id=start)
    ids = torch.tensor(json.loads(Path(folder, "prompts.json").read_text()), device=model.device)
    given = 1 if has_encoder else ids.shape[1]

    @torch.inference_mode()
    def generate() -> list[list[int]]:
        out = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=shapes.NEW_TOKENS, do_sample=False, num_beams=beams
        )
        return out[:, given:].tolist()

    return Workload(repeated(generate), generate())


def decode_mixed_transformers(name: str, folder: str, rows: int) -> Workload:
    """`generate` on batches of so many rows. A batch runs until its longest reply ends."""
    import torch
    import transformers

    model = _torch_model("AutoModelForCausalLM", name)
    model.generation_config = transformers.GenerationConfig()
    prompts = json.loads(Path(folder, "prompts.json").read_text())

    @torch.inference_mode()
    def write(batch: list[list[int]], lengths: list[int]) -> list[int]:
        width = max(map(len, batch))
        ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in batch], device=model.device)
        out = model.generate(
            ids.clamp(0), attention_mask=(ids >= 0).long(), max_new_tokens=max(lengths), do_sample=False
        )
        return [token for row, length in zip(out[:, width:].tolist(), lengths, strict=True) for token in row[:length]]

    def generate() -> list[int]:
        batches = [slice(start, start + rows) for start in range(0, len(prompts), rows)]
        return [token for batch in batches for token in write(prompts[batch], shapes.MIXED_REPLIES[batch])]

    return Workload(repeated(generate), generate())


def decode_ctranslate2(name: str, folder: str, beams: int, has_encoder: bool, form: str) -> Workload:
    import ctranslate2

    converted = ctranslate2.converters.TransformersConverter(name).convert(str(Path(folder, "converted")))
    kind = ctranslate2.Translator if has_encoder else ctranslate2.Generator
    engine = kind(converted, "auto", compute_type=form, intra_threads=usable_cores())
    backend = fetch_tokenizer(name).backend
    prompts = [[*map(backend.id_to_token, ids)] for ids in json.loads(Path(folder, "prompts.json").read_text())]

    def generate() -> list[list[int]]:
        results = engine.generate_batch(
            prompts, max_length=shapes.NEW_TOKENS, beam_size=beams, include_prompt_in_result=False, end_token=[]
        )
        return [result.sequences_ids[0] for result in results]

    def translate() -> list[list[int | None]]:
        results = engine.translate_batch(
            prompts, max_decoding_length=shapes.NEW_TOKENS, min_decoding_length=0, beam_size=beams, end_token=[]
        )
        return [[*map(backend.token_to_id, result.hypotheses[0])] for result in results]

    write: Callable[[], Any] = translate if has_encoder else generate
    return Workload(repeated(write), write())


def _encoding(name: str, hidden_states: Callable[[np.ndarray], np.ndarray], rows: int) -> Workload:
    backend, texts = fetch_tokenizer(name).backend, shapes.texts(shapes.TEXTS, shapes.TEXT_WORDS)

    def embed() -> np.ndarray:
        ids = np.array([encoding.ids for encoding in backend.encode_batch_fast(texts)], np.int64)
        vectors = np.concatenate([hidden_states(ids[i : i + rows]).mean(1) for i in range(0, len(ids), rows)])
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return Workload(repeated(embed), embed().tolist())


def encode_transformers(name: str, rows: int) -> Workload:
    import torch

    model = _torch_model("AutoModel", name)
    hidden_states = torch.inference_mode()(lambda ids: model(torch.tensor(ids, device=model.device))[0].cpu().numpy())
    return _encoding(name, hidden_states, rows)


def encode_onnx(name: str, rows: int, export: str, form: str) -> Workload:
    import onnxruntime

    from transformer.convert.hf.hub import download

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    file = "onnx/model_quantized.onnx" if form == "int8" else "onnx/model.onnx"
    session = onnxruntime.InferenceSession(download(export, [file]) / file, options)

    def hidden_states(ids: np.ndarray) -> np.ndarray:
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return session.run(None, inputs)[0]

    return _encoding(name, hidden_states, rows)
