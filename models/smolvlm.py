"""SmolVLM and Idefics3: Llama, with SigLIP over the tiles of a picture and over an overview of it."""

import math
from typing import Any

import pyggml as gg
from pyggml import nn

from . import llama, register, register_tower

AROUND = "<fake_token_around_image>"
OVERVIEW = "<global-img>"
MAX_EDGE = 4096  # as in transformers


class SmolVLM(nn.Tower):
    """GGUF's `idefics3`."""

    placeholder = "<image>"
    token = "<image>"

    def __init__(self, weights: nn.TowerWeights) -> None:
        super().__init__(weights)
        self.tile_size = weights.size("image_size")
        self.longest_edge = weights.size("preproc_image_size", 4 * self.tile_size)  # the first files lack the key
        self.side = weights.size("projector.scale_factor")
        self.token_size = self.patch_size * self.side
        n_along = self.tile_size // self.patch_size
        if not n_along or n_along % self.side:
            raise weights.error(f"a tile of {n_along} by {n_along} patches cannot be joined {self.side} by {self.side}")
        self.tile_tokens = (n_along // self.side) ** 2
        self.patches = nn.PatchEmbedding(weights)
        self.positions = weights.tensor("v.position_embd.weight", self.width, n_along**2)
        self.siglip = nn.Siglip(weights)
        self.projector = nn.Linear(weights, "mm.model.fc", self.width * self.side**2, self.n_embd)

    def lay_out(self, picture: nn.Picture, max_tokens: int | None = None) -> nn.Layout:
        size = self.tile_size
        edge = min(self.longest_edge, MAX_EDGE)
        while max_tokens and edge > size and self._n_tokens(picture, edge) > max_tokens:
            edge = (math.ceil(edge / size) - 1) * size
        rows, columns = self._tiling(picture, edge)
        picture = nn.resized(picture, *_scaled(picture, edge), "lanczos")
        picture = nn.resized(picture, columns * size, rows * size, "lanczos")
        overview = nn.whole(nn.resized(picture, size, size, "lanczos"), self.token_size)

        tokens = self.token * self.tile_tokens
        ending = f"{AROUND}{OVERVIEW}{tokens}{AROUND}"
        if rows * columns == 1:
            return nn.Layout(ending, [overview])
        text = ""
        for row in range(rows):
            for column in range(columns):
                text += f"{AROUND}<row_{row + 1}_col_{column + 1}>{tokens}"
            text += "\n"
        return nn.Layout(f"{text}\n{ending}", [*nn.cut(picture, size, size, self.token_size), overview])

    def _tiling(self, picture: nn.Picture, edge: int) -> tuple[int, int]:
        """The rows and columns of tiles, once the picture's long side is `edge`. The short one grows with it."""
        width, height = _scaled(picture, edge)
        n_long = math.ceil(edge / self.tile_size)
        aspect = width / height
        long_side = n_long * self.tile_size
        short_side = int(long_side / aspect) if width >= height else int(long_side * aspect)
        n_short = max(1, math.ceil(short_side / self.tile_size))
        return (n_short, n_long) if width >= height else (n_long, n_short)

    def _n_tokens(self, picture: nn.Picture, edge: int) -> int:
        return (math.prod(self._tiling(picture, edge)) + 1) * self.tile_tokens

    def __call__(self, pixels: gg.Tensor, tap: nn.Tap) -> gg.Tensor:
        _, columns = self.grid(pixels)
        x = self.siglip(self.patches(pixels) + self.positions, tap)
        return tap("v_result", self.projector(nn.join_squares(x, columns, self.side)))


def _scaled(picture: nn.Picture, edge: int) -> tuple[int, int]:
    """The width and height with a long side of `edge`, and an even short one."""
    aspect = picture.width / picture.height
    is_wide = picture.width >= picture.height
    short = int(edge / aspect) if is_wide else int(edge * aspect)
    short = max(1, short + short % 2)
    return (edge, short) if is_wide else (short, edge)


class TextCheckpoint(llama.Checkpoint):
    """Idefics3 allows any text model. The released ones are all Llama."""

    blocks_beside_tower = "model.text_model.layers"

    def keys(self) -> dict[str, Any]:
        self.config.section("text_config").require("model_type", "llama")
        return super().keys()


class TowerCheckpoint(nn.TowerCheckpoint):
    """Idefics3's SigLIP has other defaults."""

    defaults = nn.TowerCheckpoint.defaults | dict(hidden_size=1152, num_attention_heads=16, patch_size=32)
    prefix = r"(model\.)?(vision_model|connector)\."
    names = nn.TowerCheckpoint.names | {"modality_projection.proj": "mm.model.fc"}

    def keys(self) -> dict[str, Any]:
        keys = super().keys()
        processor = self.processor
        processor.require("resample", 1)
        processor.require("do_resize", True)
        tile_size = keys["image_size"]
        processor.section("max_image_size").require("longest_edge", tile_size)
        splits = processor.get("do_image_splitting", bool, True)
        longest_edge = processor.section("size").size("longest_edge", 4 * tile_size)
        keys["preproc_image_size"] = longest_edge if splits else tile_size
        keys["projector.scale_factor"] = self.config.size("scale_factor", 2)
        return keys


register("llama", llama.Llama, checkpoints={"idefics3": TextCheckpoint, "smolvlm": TextCheckpoint})
register_tower("idefics3", SmolVLM, checkpoints={"idefics3": TowerCheckpoint, "smolvlm": TowerCheckpoint})
