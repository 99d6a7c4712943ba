"""How fast this machine trains and samples a student, so that a tune can be planned in minutes.

The rates follow from the kind of processor, and no clock is read. So a busy machine takes longer,
and gives the same student.
"""

import math
from dataclasses import dataclass

from nestrl.compute.local import core_count
from nestrl.engine.cards import visible_cards
from nestrl.engine.checkpoint import is_supported
from nestrl.engine.processor import has_amx, has_bf16
from nestrl.store.models import model_config, model_folder
from nestrl.types.settings import Settings

# One core's operations a second in whole steps of SmolLM2-135M. The GPU's rate is a guess.
_FP32_FLOPS, _BF16_FLOPS, _AMX_FLOPS, _GPU_FLOPS = 60e9, 130e9, 148e9, 5e12
_BF16_LAYER_SECONDS = 0.03
"""What a trained layer costs one core in a step of any size. Beside fp32's products it is small."""
_CORE_GAIN = 0.65
"""What each doubling of the cores adds, as a share of one core."""
_SAMPLING = 2.5
"""The time of a sampled token, over that of one which is read."""
_PLAIN_MODEL = 3.0
_MOST_CORES = 8


@dataclass(frozen=True)
class Pace:
    layers: int
    body: float
    """The operations of one token's forward pass, less the vocabulary head's."""
    head: float
    training_rate: float
    scoring_rate: float
    layer_seconds: float = 0.0

    @classmethod
    def of(cls, settings: Settings) -> "Pace":
        config = model_config(model_folder(settings.students.small, weights=False))
        sizes = config.get("text_config", config)
        width = sizes.get("hidden_size") or sizes.get("n_embd") or sizes.get("d_model") or 1024
        layers = sizes.get("num_hidden_layers") or sizes.get("n_layer") or 24
        body = 6 * layers * width * (width + (sizes.get("intermediate_size") or 3 * width))
        shape = layers, body, 2 * width * sizes.get("vocab_size", 50_000)
        if settings.device != "cpu" and visible_cards():
            return cls(*shape, _GPU_FLOPS, _GPU_FLOPS)
        gain = 1 + _CORE_GAIN * math.log2(min(core_count(), _MOST_CORES))
        gain /= 1 if is_supported(config) else _PLAIN_MODEL
        is_fp32 = settings.precision == "fp32" or not has_bf16()
        rate = _FP32_FLOPS if is_fp32 else _AMX_FLOPS if has_amx() else _BF16_FLOPS
        return cls(
            *shape, gain * rate, gain * _FP32_FLOPS, (not is_fp32) * _BF16_LAYER_SECONDS / gain
        )

    def step(self, layers: int) -> float:
        """The seconds that a step on the top `layers` takes besides its tokens."""
        return min(layers, self.layers) * self.layer_seconds

    def training(self, tokens: float, learnt: float, layers: int) -> float:
        """The seconds to train the top `layers` on so many tokens, of which some are `learnt`."""
        backward = 1.1 * min(1, layers / self.layers)
        return (tokens * self.body * (1 + backward) + 2 * learnt * self.head) / self.training_rate

    def sampling(self, read: float, written: float) -> float:
        return (
            read * self.body + _SAMPLING * written * (self.body + self.head)
        ) / self.scoring_rate
