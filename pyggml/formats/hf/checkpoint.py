"""Present a Hugging Face checkpoint as the GGUF file that it would be converted to."""

from __future__ import annotations

import re
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from pyggml.errors import ModelError
from pyggml.formats.hf import checkpoint_config
from pyggml.formats.hf.checkpoint_config import Keys
from pyggml.formats.hf.checkpoint_names import EXPERT, USUAL, gguf_name
from pyggml.formats.hf.safetensors_reader import read_safetensors, weight_files
from pyggml.formats.hf.sentence_transformers import has_modules
from pyggml.formats.settings import Settings
from pyggml.formats.stored import ModelFiles, StoredTensor, keeps_precision

MAX_LAYERS = 4096
MAX_HEAD_SIZE = 1 << 16
IN_A_TOWER = r"(^|\.)(vision_tower|vision_model|visual|multi_modal_projector|connector|embed_vision)\."
ORDERING_PREFIX = "pyggml.checkpoint."  # in metadata; outside the architecture's keys, which saved states depend on

Order = NDArray[np.intp] | None


class Checkpoint:
    """Translates one `model_type`'s config.json and weights into GGUF's keys and names. A family says how it differs.

    - `defaults`: transformers' values for what a config leaves out.
    - `names`: GGUF's names for modules, where they are not those of the usual decoder or of the gguf package's map.
    - `skipped`: a regular expression for the weights that the text model does not need.
    - `rope_types`: the kinds of rope scaling that are implemented, and `partial_rope`: whether part of a head may turn.

    An adapter is written under transformers' names, even from a GGUF file. For that, `names` must have each projection
    that is not the usual decoder's, and of two names for one weight the later counts. Also:

    - `blocks`, `blocks_beside_tower`: the name of the list of blocks, in a text model and in one that has a tower.
    - `cut_up`: for a matrix that the family's `upgrade` cuts up, GGUF's names of the parts.
    - `transposed`: whether the blocks' matrices are stored as `(n_in, n_out)`.
    - `ordering`: the config's keys that only reorder rows, with their usual values. A converted file notes any other.

    `config` holds the text model's settings, with the defaults filled in.
    """

    defaults: ClassVar[dict[str, Any]] = {}
    names: ClassVar[dict[str, str]] = {}
    skipped: ClassVar[str] = rf"{IN_A_TOWER}|(^|\.)(audio_tower|embed_audio|mtp)\.|\.inv_freq$"
    rope_types: ClassVar[tuple[str, ...]] = ("default", "linear", "yarn", "llama3")
    partial_rope: ClassVar[bool] = False
    blocks: ClassVar[str] = "model.layers"
    blocks_beside_tower: ClassVar[str] = "model.language_model.layers"
    cut_up: ClassVar[dict[str, tuple[str, ...]]] = {}
    transposed: ClassVar[bool] = False
    ordering: ClassVar[dict[str, Any]] = {}

    def __init__(self, architecture: str, config: Settings) -> None:
        self.architecture = architecture
        self._only_embeds = False
        values = {**self.defaults, **config.values, **config.section("text_config").values}
        if config.values.get("tie_word_embeddings") is True:  # the output layer belongs to the outer model
            values["tie_word_embeddings"] = True
        self.config = Settings(values, config.origin)

    # The settings

    def keys(self) -> Keys:
        """GGUF's metadata, without the architecture's prefix. Refuses any setting that is not implemented."""
        config = self.config
        rope = self.rope
        quantization = config.section("quantization_config")
        if "quantization_config" in config and quantization.values.get("quant_method") != "mxfp4":
            raise config.error("quantization_config is not supported; use the unquantized checkpoint or a GGUF file")
        self.check_activation()
        config.require("use_bidirectional_attention", False, "vision")
        config.require("is_causal", True)
        config.require("rope_interleaved", False)
        rope.require("rope_type", *self.rope_types)

        n_head = config.size("num_attention_heads")
        keys: Keys = {
            "block_count": self.n_layer,
            "context_length": config.size("max_position_embeddings"),
            "embedding_length": config.size("hidden_size"),
            "feed_forward_length": config.size("intermediate_size"),
            "attention.head_count": n_head,
            "attention.head_count_kv": config.size("num_key_value_heads", n_head),
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": config.get("rms_norm_eps", float),
        }
        if self.partial_rope:
            keys["rope.dimension_count"] = int(self.head_size * rope.positive("partial_rotary_factor", 1.0))
        else:
            rope.require("partial_rotary_factor", 1)
            rope.require("mrope_section")
        return keys | checkpoint_config.rope_keys(rope, keys["context_length"])

    def check_activation(self) -> None:
        """Refuses another activation than the one that the architecture computes."""
        self.config.require("hidden_act", "silu", "swish")

    @cached_property
    def settings(self) -> Settings:
        """The result of `keys`. Orders of rows depend only on this and `ordering`, which a GGUF file has too."""
        return Settings({key: rounded(value) for key, value in self.keys().items()}, self.config.origin)

    @cached_property
    def rope(self) -> Settings:
        """The rope parameters, however the config spells them."""
        return checkpoint_config.rope_settings(self.config)

    def local_rope_base(self, default: float) -> float:
        """The base of the window layers' own rope, which must not be scaled."""
        local = self.config.section("rope_parameters").section("sliding_attention")
        local.require("rope_type", "default")
        return local.positive("rope_theta", default)

    @property
    def n_layer(self) -> int:
        """The number of blocks."""
        return self.config.size("num_hidden_layers", at_most=MAX_LAYERS)

    @property
    def head_size(self) -> int:
        """The length of one attention head."""
        usual = self.config.size("hidden_size") // self.config.size("num_attention_heads")
        return self.config.size("head_dim", usual, at_most=MAX_HEAD_SIZE)

    def expert_keys(self, *spellings: str) -> Keys:
        """How many experts there are, under the first of these keys that the config has, and how many a token uses."""
        key = next((key for key in spellings if key in self.config), spellings[-1])
        return {"expert_count": self.config.size(key), "expert_used_count": self.config.size("num_experts_per_tok")}

    def window_keys(self, period: int) -> Keys:
        """The window and, unless just the last layer of each `period` sees everything, which layers have it."""
        windowed = self.layers_of("sliding_attention", "full_attention")
        is_unused = windowed and not any(windowed) and "sliding_window" not in self.config
        keys: Keys = {"attention.sliding_window": 0 if is_unused else self.config.size("sliding_window")}
        if windowed and windowed != [(i + 1) % period != 0 for i in range(self.n_layer)]:
            keys["attention.sliding_window_pattern"] = windowed
        return keys

    def layers_of(self, kind: Any, other: Any, key: str = "layer_types") -> list[bool] | None:
        """Which layers the config lists as `kind` and not as `other`, or None if it has no such list."""
        kinds = self.config.get(key, list, [])
        if not kinds:
            return None
        if len(kinds) != self.n_layer or any(found not in (kind, other) for found in kinds):
            raise self.config.error(f"{key} should hold {kind} or {other} for each layer")
        return [found == kind for found in kinds]

    # The weights

    def gguf_name(self, name: str) -> str:
        """GGUF's name for one of the checkpoint's weights. All of a layer's experts have the same."""
        found = gguf_name(name, self.names, self.architecture)
        if found is None:
            raise self.config.error(f"the weights include {name!r:.100}, which is not supported in {self.architecture}")
        return found

    def modules(self, layers: list[str]) -> list[str]:
        """The names that modules may have in a block with these linear `layers`, such as "attn_q".

        Of two names for the same weight, a new adapter uses the first.
        """
        return list(dict.fromkeys([*reversed(self.names), *USUAL]))

    def is_published_with_tower(self) -> bool:
        """Whether a checkpoint with these `settings` usually has a tower, which its GGUF file does not say."""
        return False

    def row_order(self, name: str, n: int) -> Order:
        """The order in which GGUF holds the `n` outputs of a weight or its bias, or None if it is the checkpoint's."""
        return None

    def column_order(self, name: str, n: int) -> Order:
        """As `row_order`, for a matrix's `n` inputs."""
        return None

    def offset(self, name: str) -> float:
        """What GGUF adds to a vector: 1, where a norm multiplies by `1 + weight`."""
        return 0.0

    def convert(self, name: str, tensor: StoredTensor) -> dict[str, StoredTensor]:
        """What GGUF holds for a weight that has been given its GGUF `name`: usually that one, and at times several."""
        if name.endswith("ffn_gate_up_exps.weight") and len(tensor.ne) == 3:  # llama.cpp runs halves in any family
            halves = {"gate": slice(tensor.ne[1] // 2), "up": slice(tensor.ne[1] // 2, None)}
            return {name.replace("gate_up", part): tensor.take(rows, 1) for part, rows in halves.items()}
        if self.transposed and name.startswith("blk.") and len(tensor.ne) == 2:
            tensor = tensor.transposed()
        if "conv" in name and tensor.ne[1:-1] == (1,):  # each channel has its own kernel
            tensor = tensor.reshaped(tensor.ne[0], tensor.ne[2])
        rows = self.row_order(name, tensor.ne[-1])
        if rows is not None:
            tensor = tensor.take(rows, len(tensor.ne) - 1)
        columns = self.column_order(name, tensor.ne[0])
        if columns is not None and not tensor.type.is_quantized:
            tensor = tensor.take(columns, 0)
        if keeps_precision(name, tensor):
            offset = np.float32(self.offset(name))
            tensor = tensor.mapped(lambda values: values + offset)
        return {name: tensor}

    def tensors(self, stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        """All that GGUF holds for the checkpoint's weights. Override it to add those that the config implies."""
        renamed = self.renamed(stored)
        self.tie_embeddings(renamed)
        tensors: dict[str, StoredTensor] = {}
        for name, tensor in renamed.items():
            tensors |= self.convert(name, tensor)
        if self.rope.values["rope_type"] == "llama3":
            n_dims = self.settings.size("rope.dimension_count", self.head_size, at_most=MAX_HEAD_SIZE)
            factors = checkpoint_config.llama3_frequency_factors(self.rope, n_dims)
            tensors["rope_freqs.weight"] = StoredTensor.of(factors)
        elif "proportional" in self.rope_types:  # llama.cpp needs these in such a family, even if all are 1
            n_dims = self.settings.size("rope.dimension_count", at_most=MAX_HEAD_SIZE)
            tensors["rope_freqs.weight"] = StoredTensor.of(checkpoint_config.proportional_factors(self.rope, n_dims))
        return tensors

    def tie_embeddings(self, tensors: dict[str, StoredTensor]) -> None:
        """GGUF ties the output layer by leaving it out. As in transformers, one that differs is never tied."""
        config = self.config
        is_tied = self.config.get("tie_word_embeddings", bool, False)
        if is_tied and "token_embd.weight" not in tensors and "output.weight" in tensors:
            tensors["token_embd.weight"] = tensors.pop("output.weight")
        if "token_embd.weight" not in tensors:
            raise config.error("the weights lack embed_tokens")
        rows = tensors["token_embd.weight"].ne[-1]
        if rows != config.size("vocab_size"):
            raise config.error(f"vocab_size is {config.size('vocab_size')}, but embed_tokens has {rows} rows")
        if "output.weight" not in tensors:
            is_bare = any(re.search(r"(?<!Head)Model$", str(name)) for name in config.get("architectures", list, []))
            if not (is_tied or is_bare or self._only_embeds):  # an embedder has no output layer
                raise config.error("tie_word_embeddings is not set, but the weights lack lm_head")
        elif is_tied and _equal(tensors["output.weight"], tensors["token_embd.weight"]):
            del tensors["output.weight"]

    def read(self, folder: Path, name: str) -> ModelFiles:
        """The model in a folder with safetensors weights. Only a tied output layer's are read, to compare them."""
        metadata = {"general.architecture": self.architecture, "general.name": name}
        metadata |= {f"{self.architecture}.{key}": value for key, value in self.settings.values.items()}
        for key, usual in self.ordering.items():
            if (value := self.config.get(key, type(usual), usual)) != usual:
                metadata[ORDERING_PREFIX + key] = value
        generation = Settings.read(folder / "generation_config.json", optional=True)
        metadata |= checkpoint_config.sampling_defaults(generation)

        paths = weight_files(folder)
        if not paths[0].exists() and any(folder.glob("pytorch_model*.bin")):
            raise ModelError(
                f"{folder} holds PyTorch pickles, which can run code and are not read; get it as safetensors"
            )
        self._only_embeds = has_modules(folder)  # its config may still name the model that it was trained from
        tensors = self.tensors(read_safetensors(*paths, skip=re.compile(self.skipped).search))
        headless = "output.weight" not in tensors and not self.config.get("tie_word_embeddings", bool, False)
        return ModelFiles(name, metadata, tensors, tuple(paths), folder, headless)

    def renamed(self, stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        """The tensors under GGUF's names, with each layer's experts stacked."""
        config = self.config
        n_layer = self.n_layer
        tensors: dict[str, StoredTensor] = {}
        experts: dict[str, dict[int, StoredTensor]] = defaultdict(dict)
        for original, tensor in stored.items():
            layer = re.search(r"\.(\d{1,9})\.", original)
            if layer and int(layer[1]) >= n_layer:
                if int(layer[1]) < n_layer + config.get("num_nextn_predict_layers", int, 0):
                    continue  # a draft head, which checkpoint_head.py reads
                raise config.error(f"num_hidden_layers is {n_layer}, but the weights include {original!r}")
            if 0 in tensor.ne:
                continue  # such as the shared experts of a model that has none
            name = self.gguf_name(original)
            if not 1 <= len(tensor.ne) <= 3:
                raise config.error(f"the weight {original!r} has the impossible shape {list(tensor.ne[::-1])}")
            if expert := EXPERT.search(original):
                experts[name][int(expert[1])] = tensor
            elif tensors.setdefault(name, tensor) is not tensor:
                raise config.error(f"{original!r:.100} is not the only weight that would become {name}")
        for name, parts in experts.items():
            if sorted(parts) != list(range(len(parts))) or len({(part.type, part.ne) for part in parts.values()}) > 1:
                raise config.error(f"some experts of {name} are missing, or differ in shape or type")
            tensors[name] = StoredTensor.stacked([parts[i] for i in range(len(parts))])
        return tensors


def rounded(value: Any) -> Any:
    """Floats as GGUF stores them, so that a checkpoint and its conversion are the same model."""
    if isinstance(value, list):
        return [rounded(item) for item in value]
    return float(np.float32(min(value, 3e38))) if isinstance(value, float) else value


def _equal(a: StoredTensor, b: StoredTensor) -> bool:
    """Compares a piece at a time, which takes little memory and ends at the first difference."""
    if a.ne != b.ne:
        return False
    x, y = (t.read() if a.type is b.type else t.floats().reshape(-1) for t in (a, b))
    size = 1 << 20
    return all(np.array_equal(x[i : i + size], y[i : i + size]) for i in range(0, len(x), size))
