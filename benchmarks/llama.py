"""llama.cpp on one workload, for `throughput`. It needs `pip install llama-cpp-python`.

    python -m benchmarks.llama docqa --bits 4

It is set up as for a batch job: every row in one batch, flash attention, one pool of KV, and each
prompt's prefix shared with the prompt before it. Tokens, stops and grammars are handled by this
project's code, so that only the model's passes differ. The model must be a plain Llama.
"""

import argparse
import ctypes
import json
import time
from pathlib import Path

import llama_cpp as cpp
import mlx.core as mx
import numpy as np
from mlx_lm.gguf import permute_weights, translate_weight_names

from benchmarks import harness
from pipeline.engine.decode.draws import grammar_masks
from pipeline.engine.schedule.prefix_tree import common_length
from pipeline.records import Model
from pipeline.system import hub, machine
from pipeline.text.completion import Completion
from pipeline.text.grammar import Grammars
from pipeline.text.tokenizer import tokenizer_of

_FORMATS = {4: cpp.LLAMA_FTYPE_MOSTLY_Q4_0, 8: cpp.LLAMA_FTYPE_MOSTLY_Q8_0}
_MOST_ROWS = 256  # llama.cpp's limit on sequences


def convert(model: Model, bits: int | None) -> Path:
    """The same weights as a GGUF file. It has no vocabulary, since it is only given token ids."""
    source, path = hub.folder(model), harness.scratch() / "model.gguf"
    config = json.loads((source / "config.json").read_text())
    if config["model_type"] != "llama" or config.get("rope_scaling") or "quantization" in config:
        raise SystemExit("Only a Llama with plain RoPE and 16-bit weights can be converted.")
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    tensors = {}
    for file in source.glob("*.safetensors"):
        for name, weight in mx.load(str(file)).items():
            if count := heads.get(name.split(".")[-2]):
                weight = permute_weights(weight, count)
            dtype = mx.float16 if weight.ndim == 2 else mx.float32
            tensors[translate_weight_names(name)] = weight.astype(dtype)
    sizes = {
        "vocab_size": "vocab_size",
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "attention.head_count": "num_attention_heads",
        "attention.head_count_kv": "num_key_value_heads",
    }
    metadata = {f"llama.{key}": mx.array(config[name], mx.uint32) for key, name in sizes.items()}
    metadata["llama.rope.freq_base"] = mx.array(float(config["rope_theta"]))
    metadata["llama.attention.layer_norm_rms_epsilon"] = mx.array(config["rms_norm_eps"])
    names = {"general.architecture": "llama", "tokenizer.ggml.model": "none"}
    mx.save_gguf(str(path), tensors, metadata | names)
    if not bits:
        return path
    quantized, options = path.with_stem("quantized"), cpp.llama_model_quantize_default_params()
    options.ftype = _FORMATS[bits]
    if cpp.llama_model_quantize(bytes(path), bytes(quantized), ctypes.byref(options)):
        raise SystemExit("llama.cpp could not quantize the model.")
    return quantized


class Context:
    """A model with room for `rows` sequences of `length` tokens."""

    def __init__(self, path: Path, rows: int, length: int) -> None:
        model = cpp.llama_model_load_from_file(bytes(path), cpp.llama_model_default_params())
        self.vocab_size = cpp.llama_vocab_n_tokens(cpp.llama_model_get_vocab(model))
        options = cpp.llama_context_default_params()
        options.n_seq_max, options.n_ctx, options.n_batch = rows, rows * length, max(rows, length)
        options.n_threads = options.n_threads_batch = machine.usable_cores()
        options.kv_unified, options.flash_attn_type = True, cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        self._context = cpp.llama_init_from_model(model, options)
        self._batch = cpp.llama_batch_init(options.n_batch, 0, 1)
        self.kv = cpp.llama_get_memory(self._context)

    def forward(self, rows: dict[int, Completion], computed: list[int]) -> list[np.ndarray]:
        """Each row's next logits, after its tokens from `computed` on."""
        batch, ends = self._batch, []
        batch.n_tokens = 0
        for sequence, row in rows.items():
            for position in range(computed[sequence], len(row.tokens)):
                at = batch.n_tokens
                batch.token[at], batch.pos[at] = row.tokens[position], position
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, sequence
                batch.logits[at] = position == len(row.tokens) - 1
                batch.n_tokens += 1
            computed[sequence] = len(row.tokens)
            ends.append(batch.n_tokens - 1)
        if status := cpp.llama_decode(self._context, batch):
            raise SystemExit(f"llama_decode returned {status}.")
        pointers = (cpp.llama_get_logits_ith(self._context, end) for end in ends)
        return [np.ctypeslib.as_array(pointer, (self.vocab_size,)) for pointer in pointers]


def append_best(row: Completion, logits: np.ndarray) -> None:
    if (mask := grammar_masks([(row, [])], len(logits))) is not None:
        allowed = np.unpackbits(mask.view(np.uint8), count=len(logits), bitorder="little")
        logits = np.where(allowed, logits, -np.inf)
    row.append(int(logits.argmax()))


def generate(context: Context, rows: list[Completion]) -> None:
    """In sorted order, a prompt shares the most with the one before it."""
    rows = sorted(rows, key=lambda row: row.tokens)
    computed = [0] * len(rows)
    for sequence, row in enumerate(rows):
        if sequence:
            earlier = rows[sequence - 1].tokens[: computed[sequence - 1]]
            computed[sequence] = common_length(earlier, row.tokens[:-1])
            cpp.llama_memory_seq_cp(context.kv, sequence - 1, sequence, 0, computed[sequence])
        append_best(row, *context.forward({sequence: row}, computed))
    active = dict(enumerate(rows))
    while active := {sequence: row for sequence, row in active.items() if not row.finish_reason}:
        for row, logits in zip(active.values(), context.forward(active, computed), strict=True):
            append_best(row, logits)


def main(options: argparse.Namespace) -> None:
    requests = harness.requests(options, options.name)
    if len(requests) > _MOST_ROWS:
        raise SystemExit(f"llama.cpp takes {_MOST_ROWS} rows at most. Pass --rows.")
    model = requests[0].model
    tokenizer = tokenizer_of(model)
    prompts = tokenizer.prompts(requests)
    cpp._logger.set_verbose(False)
    cpp.llama_backend_init()
    length = max(map(len, prompts)) + requests[0].sampling.max_tokens
    context = Context(convert(model, options.bits), len(requests), length)
    grammars = Grammars(tokenizer, context.vocab_size, print)
    rows = [
        Completion(request, prompt, tokenizer, grammars.of(request))
        for request, prompt in zip(requests, prompts, strict=True)
    ]
    context.forward({0: rows[0]}, [0])  # a warm-up, which brings the weights into memory
    cpp.llama_memory_clear(context.kv, False)
    started = time.perf_counter()
    generate(context, rows)
    seconds, answers = time.perf_counter() - started, [row.answer() for row in rows]
    if options.texts:
        options.texts.write_text(json.dumps([answer.text for answer in answers]))
    harness.report(seconds=seconds, output_tokens=sum(a.completion_tokens for a in answers))


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("name", choices=harness.FOUR)
    parser.add_argument("--bits", type=int, choices=_FORMATS, help="Q4_0 or Q8_0, not 16 bits")
    parser.add_argument("--texts", type=Path, help="where to write them, as a JSON list")
    main(parser.parse_args())
