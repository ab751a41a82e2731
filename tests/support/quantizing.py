"""Stores a plain model as releases in FP8 and in 4 bits are stored."""

import json
import shutil

import torch
from torch.nn.functional import pad

from tests.support import tiny


def to_fp8(weight, block):
    """Its codes and scales by the ending of their names, and the values that they stand for."""
    rows, columns = weight.shape
    tiles = pad(weight.float(), (0, -columns % block[1], 0, -rows % block[0]))
    tiles = tiles.unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0]))
    scales = tiles.abs().amax((1, 3), keepdim=True) / 448
    codes = (tiles / scales).to(torch.float8_e4m3fn)
    codes, values = (x.flatten(2).flatten(0, 1)[:rows, :columns].contiguous() for x in (codes, codes.float() * scales))
    return {"": codes, "_scale_inv": scales[:, 0, :, 0].contiguous()}, values


def to_int4(weight, group):
    groups = weight.float().unflatten(1, (-1, group))
    scales = (groups.abs().amax(-1, keepdim=True) / 7).to(weight.dtype)
    codes = (groups / scales).round().clamp(-8, 7)
    nibbles = (codes.flatten(1) + 8).to(torch.uint8)
    packed = (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).view(torch.int32)
    stored = {"_packed": packed, "_scale": scales[..., 0].contiguous(), "_shape": torch.tensor(weight.shape)}
    return stored, (codes * scales.float()).flatten(1)


def quantize(plain, folder, settings):
    """Writes the release, and gives `plain` the values that it stands for."""
    shutil.copytree(plain, folder)
    values, is_fp8 = {}, settings["quant_method"] == "fp8"

    def change(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight") and "vis" not in name]:
            if is_fp8 or (tensors[name].shape[1] % 32 == 0 and "attn" not in name):
                weight = tensors.pop(name)
                stored, exact = to_fp8(weight, settings["weight_block_size"]) if is_fp8 else to_int4(weight, 32)
                values[name] = exact.to(weight.dtype)
                tensors.update({name + ending: tensor for ending, tensor in stored.items()})

    tiny.edit_weights(folder, change)
    tiny.edit_weights(plain, lambda tensors: tensors.update(values))
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config)["quantization_config"] = settings
    (folder / "config.json").write_text(json.dumps(config))
    assert values
    return folder
