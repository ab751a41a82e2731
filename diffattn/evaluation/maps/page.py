"""`view.html`. The maps are packed into it, and `page.js` draws them."""

import base64
import hashlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from diffattn.evaluation.maps.reading import Maps
from diffattn.evaluation.pages import template

PAGE_FILE = "view.html"
BYTES_FOR_A_WEIGHT = 2 * 4 / 3  # 16 bits, in base64


def packed_model(name: str, by_layer: dict[int, Maps], queries: list[int]) -> dict[str, Any]:
    return {"name": name, "layers": {layer: _packed_layer(maps, queries) for layer, maps in by_layer.items()}}


def _packed_layer(maps: Maps, queries: list[int]) -> dict[str, Any]:
    """A head's rows follow each other, and each ends at its query. A weight is kept as its root, in 16 bits."""
    visible = torch.arange(maps.first.shape[-1]) <= torch.tensor(queries)[:, None]

    def weights(rows: Tensor) -> str:
        return _text((rows[0][:, visible].sqrt() * 65535).round(), "<u2")

    packed = {"heads": maps.first.shape[1], "first": weights(maps.first)}
    if maps.second is None or maps.lambdas is None or maps.factor is None:
        return packed
    # The share of the first map's attention that is gone once the signed map is scaled to the same sum.
    scaled = maps.signed * maps.first.sum(-1, keepdim=True) / maps.signed.sum(-1, keepdim=True)
    cancelled = (maps.first - scaled).clamp(min=0).sum(-1).nan_to_num(0, 0, 0).mean(-1)[0]
    packed["lam"] = _text(maps.lambdas[0], "<f4")
    packed["factor"] = _text(maps.factor[0], "<f4")
    packed["second"] = weights(maps.second)
    packed["cancelled"] = [round(share, 5) for share in cancelled.tolist()]
    return packed


def _text(values: Tensor, dtype: str) -> str:
    return base64.b64encode(values.numpy().astype(dtype).tobytes()).decode()


def render_page(tokens: list[str], queries: list[int], models: list[dict[str, Any]]) -> str:
    script = Path(__file__).with_name("page.js").read_text("utf-8")
    return template(Path(__file__).with_name("page.html.jinja")).render(
        data={"tokens": tokens, "queries": queries, "models": models},
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
