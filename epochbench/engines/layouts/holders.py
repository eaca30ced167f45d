"""Which stages of a pipeline hold each weight."""

from collections import defaultdict

from torch import nn

from epochbench.engines.layouts.decoder import Decoder
from epochbench.engines.layouts.stage import stage_of_each_block
from epochbench.engines.objective import Objective

Holders = tuple[int, ...]  # one stage, the first and the last, or all


def of_weights(objective: Objective, stages: int) -> dict[str, Holders]:
    """By name. What is neither in a block, the embedding nor the head is on every stage."""
    decoder = Decoder.of(objective.network)
    by_block = stage_of_each_block(len(decoder.blocks), stages)
    parts: list[tuple[nn.Module | None, int]] = list(zip(decoder.blocks, by_block, strict=True))
    parts += [(decoder.token_embedding, 0), (decoder.model.get_output_embeddings(), stages - 1)]
    stage_of = {
        module: stage for part, stage in parts if part is not None for module in part.modules()
    }
    everywhere = tuple(range(stages))
    users = defaultdict[nn.Parameter, set[int]](set)
    for module in objective.modules():
        for weight in module.parameters(recurse=False):
            users[weight].update([stage_of[module]] if module in stage_of else everywhere)

    def holders(using: set[int]) -> Holders:
        is_simple = len(using) == 1 or using == {0, stages - 1}
        return tuple(sorted(using)) if is_simple else everywhere

    return {name: holders(users[weight]) for name, weight in objective.named_parameters()}
