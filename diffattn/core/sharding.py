"""The part of a trained parameter that one rank's optimizer updates, under each engine."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from diffattn.core.compat import private


class Part(NamedTuple):
    values: Tensor  # flat, and the very memory that the optimizer changes
    offset: int  # of the first of them in the flattened parameter
    shape: torch.Size  # of the whole parameter


def own_part(parameter: Any) -> Part:
    if hasattr(parameter, "ds_id"):  # ZeRO-3 gives each rank an equal piece, and pads the last
        locate = private(private(parameter, "_z3_optimizer"), "_get_fp32_opt_state_partition")
        values, _ = locate(parameter, release_swap_buffers=False)
        offset = torch.distributed.get_rank(parameter.ds_process_group) * len(values)
        return Part(values.detach()[: max(parameter.ds_numel - offset, 0)], offset, parameter.ds_shape)
    if hasattr(parameter, "get_full_hp_param"):  # ZeRO-1 and ZeRO-2 divide all parameters as one long vector
        piece = private(parameter, "_hp_mapping")
        if piece is None:
            return Part(torch.empty(0), 0, parameter.shape)
        return Part(piece.get_hp_fragment().detach(), piece.lp_fragment_address.start, parameter.shape)
    if isinstance(parameter, DTensor):  # FSDP2 divides the rows
        mesh = parameter.device_mesh
        rows_before = math.ceil(len(parameter) / mesh.size(-1)) * mesh.get_local_rank(mesh.ndim - 1)
        return Part(parameter.to_local().detach().view(-1), rows_before * parameter.shape[1:].numel(), parameter.shape)
    return Part(parameter.detach().view(-1), 0, parameter.shape)
