"""Options that several commands share. Where llama.cpp has the option, its spelling is accepted."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from typer import Argument, Option

import pyggml as gg
from pyggml.cli.inputs import read_template
from pyggml.kv.disk.folder import prepared_folder

Source = Annotated[
    str, Argument(metavar="MODEL", help="A GGUF file, a checkpoint folder, or a hub id (owner/name[:Q4_K_M]).")
]
System = Annotated[str | None, Option("-sys", "--system-prompt", "--system", help="The system prompt.")]
ChatTemplate = Annotated[
    str | None,
    Option(
        "--chat-template", "--chat-template-file", help="Jinja, or its .jinja or .json file, to replace the model's."
    ),
]
ReasoningFormat = Annotated[
    Literal["auto", "deepseek", "none"],
    Option("--reasoning-format", help="With none, a thought stays in the answer's text. Otherwise it is kept apart."),
]


@dataclass(frozen=True)
class ModelOptions:
    """How to load the model and size its context."""

    n_ctx: Annotated[
        int | None,
        Option("-c", "--ctx-size", min=0, help="Tokens in the KV cache. By default, or with 0, the trained length."),
    ] = None
    n_threads: Annotated[int | None, Option("-t", "--threads", min=1, help="By default, the usable cores.")] = None
    quantize: Annotated[
        str | None, Option("-q", "--quantize", help="Convert at load, such as q8_0, q4_0 or q4_k_m.")
    ] = None
    type_k: Annotated[str, Option("-ctk", "--cache-type-k", help="f32, f16, bf16, q8_0 or q4_0.")] = "f16"
    type_v: Annotated[str, Option("-ctv", "--cache-type-v", help="The same for V.")] = "f16"
    n_ubatch: Annotated[int, Option("-ub", "--ubatch-size", min=1, help="Tokens in one pass.")] = 512
    flash_attn: Annotated[
        Literal["on", "off", "auto"], Option("-fa", "--flash-attn", help="Flash attention; auto is on.")
    ] = "on"
    swa_full: Annotated[bool, Option("--swa-full", help="Keep every cell of window layers.")] = False
    no_repack: Annotated[bool, Option("--no-repack", help="Run from the mapped file: slower, in less memory.")] = False
    lora: Annotated[str | None, Option("--lora", help="An adapter: a PEFT folder, a hub id or a GGUF file.")] = None

    def __post_init__(self) -> None:
        if self.n_ctx == 0:
            object.__setattr__(self, "n_ctx", None)

    def load(
        self, source: str, chat_template: str | None = None, mmproj: str | Literal[False] | None = None
    ) -> gg.Model:
        """The model, with the template if one is given."""
        template = chat_template and read_template(chat_template)
        repack = False if self.no_repack else None
        model = gg.load(source, quantize=self.quantize, repack=repack, lora=self.lora, mmproj=mmproj)
        if template:
            model.tokenizer.chat_template = template
        return model

    @property
    def context(self) -> dict[str, Any]:
        """Keywords for `Model.context` and `LLM`."""
        names = ("n_ctx", "n_threads", "n_ubatch", "type_k", "type_v", "swa_full")
        keywords = {name: getattr(self, name) for name in names if getattr(self, name)}
        keywords["flash_attn"] = self.flash_attn != "off"
        return keywords


@dataclass(frozen=True)
class Drafts:
    """How to guess tokens ahead. By default they are looked up in the text so far."""

    model_draft: Annotated[
        str | None, Option("-md", "--model-draft", help="A smaller model or a draft head's file, to guess ahead.")
    ] = None
    no_draft: Annotated[bool, Option("--no-draft", help="Guess no tokens ahead.")] = False

    def __post_init__(self) -> None:
        if self.model_draft is not None and self.no_draft:
            raise ValueError("give -md or --no-draft, not both")

    @property
    def draft(self) -> bool | str:
        """The keyword for `LLM`."""
        if self.model_draft is not None:
            return self.model_draft
        return not self.no_draft


@dataclass(frozen=True)
class PromptsOnDisk:
    """Where long prompts outlive the process. By default they do not."""

    prompt_cache: Annotated[
        str | None, Option("--prompt-cache", metavar="DIR", help="Keep long prompts in this folder, for later runs.")
    ] = None
    prompt_cache_gib: Annotated[
        float | None, Option("--prompt-cache-gib", min=0.001, max=1e6, help="That folder's limit; by default 16.")
    ] = None

    def __post_init__(self) -> None:
        if self.prompt_cache is None and self.prompt_cache_gib is not None:
            raise ValueError("--prompt-cache-gib is the limit of a --prompt-cache; give that too")
        if self.prompt_cache is not None:
            prepared_folder(self.prompt_cache)  # a server may load its first model much later

    @property
    def keywords(self) -> dict[str, Any]:
        """Keywords for `LLM`."""
        keywords: dict[str, Any] = {"prompt_cache": self.prompt_cache}
        if self.prompt_cache_gib is not None:
            keywords["prompt_cache_bytes"] = int(self.prompt_cache_gib * 2**30)
        return keywords


@dataclass(frozen=True)
class Vision:
    """How the model sees pictures. By default its tower is looked for beside it, at the first picture."""

    mmproj: Annotated[
        str | None, Option("-mm", "--mmproj", help="The vision tower's GGUF file, if it is not beside the model.")
    ] = None
    no_mmproj: Annotated[bool, Option("--no-mmproj", help="Use no tower, and take no pictures.")] = False
    image_max_tokens: Annotated[
        int | None, Option("--image-max-tokens", min=1, help="Scale each picture down to this many tokens: faster.")
    ] = None

    def __post_init__(self) -> None:
        if self.mmproj is not None and self.no_mmproj:
            raise ValueError("give --mmproj or --no-mmproj, not both")

    @property
    def tower(self) -> str | Literal[False] | None:
        """The keyword `mmproj` for `load`."""
        return False if self.no_mmproj else self.mmproj


@dataclass(frozen=True)
class Sampling:
    """How to choose tokens. What is not given comes from the model's own defaults."""

    max_tokens: Annotated[
        int, Option("-n", "--n-predict", min=-1, help="Most tokens to generate; -1 is no limit.")
    ] = -1
    temperature: Annotated[float | None, Option("--temp", "--temperature", help="0 takes the likeliest token.")] = None
    top_k: Annotated[int | None, Option("--top-k", help="Keep this many tokens; 0 keeps all.")] = None
    top_p: Annotated[float | None, Option("--top-p", help="Keep tokens up to this total probability.")] = None
    min_p: Annotated[float | None, Option("--min-p", help="Drop tokens under this share of the best.")] = None
    repetition_penalty: Annotated[float | None, Option("--repeat-penalty", help="1 is none.")] = None
    seed: Annotated[int, Option("-s", "--seed", min=-1, help="-1 is random.")] = -1
    stop: Annotated[list[str] | None, Option("-r", "--stop", help="Stop at this text; may be repeated.")] = None

    @property
    def keywords(self) -> dict[str, Any]:
        """Keywords for `LLM.stream`."""
        keywords = {name: value for name, value in dataclasses.asdict(self).items() if value is not None}
        for name in ("max_tokens", "seed"):
            if keywords[name] == -1:
                keywords[name] = None
        return keywords
