"""What `convert`, `export`, `collapse`, `inspect` and `families` print."""

import json
import logging
from dataclasses import asdict
from typing import Annotated, Any

import typer

from diffattn_cli.console import library, say, say_aligned, say_pushed, say_table


def show_conversion(result: Any, dry_run: bool) -> None:
    say(f"{'Would write' if dry_run else 'Wrote'} {result.output}")
    rows = _describe(result.summary)
    if not dry_run:
        rows["logit difference"] = _logit_difference(result.logit_difference)
    say_table(rows)
    say_pushed(result.commit_url)


def show_export(result: Any) -> None:
    before = result.before
    after = result.after
    rows = {
        "family": after.family,
        "parameters": f"{after.parameters:,} ({after.parameters / _source_parameters(before):.2f}× the source's)",
        "cache per token": _cache(after.cache_bytes_per_token, before.plain_cache_bytes_per_token),
        "disk": _size(after.disk_bytes),
        "logit difference": _logit_difference(result.logit_difference),
    }
    if result.rounding_after is not None:
        rows[f"rounding in {after.dtype}"] = (
            f"{result.rounding_after:.2g} nats a token ({result.rounding_before:.2g} before)"
        )
    say(f"Wrote {result.output}")
    say_table(rows)
    say_pushed(result.commit_url)
    for warning in result.warnings:
        logging.getLogger("diffattn").warning("%s", warning)


def show_collapse(result: Any) -> None:
    parameters = []
    caches = []
    for summary in (result.before, result.after):
        parameters.append(f"{summary.parameters:,} ({summary.parameters / _source_parameters(result.before):.2f}×)")
        cache = summary.cache_bytes_per_token
        caches.append(f"{cache:,} bytes ({cache / result.before.plain_cache_bytes_per_token:.2f}×)")
    rows = {
        "layers kept": ", ".join(map(str, result.kept)) or f"none, so this is a plain {result.after.family}",
        "KL": f"{result.kl:.2g} nats a token, on {result.tokens:,} tokens that had no part in the fit",
        "same top token": f"{result.agreement:.1%}",
        "parameters": " to ".join(parameters),
        "cache per token": " to ".join(caches),
    }
    say(f"Wrote {result.output}")
    say_table(rows)
    say("Factors are over the source. Unlike an export, this model only approximates the one that it was made from.")
    say_pushed(result.commit_url)


def show_summary(summary: Any, *, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    if as_json:
        say(json.dumps(asdict(summary), indent=2))
        return
    say_table(_describe(summary))
    if summary.layers:
        say("\n  layer         λ  distance between the groups")
    for layer in summary.layers:
        lam = "by token" if layer.lambda_mean is None else f"{layer.lambda_mean:.3f}"
        say(f"  {layer.layer:>5}  {lam:>8}  {layer.distance:.2%}")


def families() -> None:
    """List the families that can be converted, and what each supports."""
    with library():
        from diffattn.conversion.inspection import support_table

        say_aligned(support_table())


def _describe(summary: Any) -> dict[str, str]:
    layers = f"{len(summary.differential_layers)} of {summary.total_layers} layers"
    share = summary.added_parameters / _source_parameters(summary)
    return {
        "family": f"{summary.family} ({summary.dtype})",
        "variant": f"{summary.variant}, in {layers}" if summary.variant else "none: plain attention",
        "parameters": f"{summary.parameters:,}",
        "added parameters": f"{summary.added_parameters:,} (+{share:.1%})",
        "cache per token": _cache(summary.cache_bytes_per_token, summary.plain_cache_bytes_per_token),
        "disk": _size(summary.disk_bytes),
    }


def _source_parameters(summary: Any) -> int:
    return summary.parameters - summary.added_parameters


def _logit_difference(difference: float | None) -> str:
    return "not verified" if difference is None else f"{difference:.2g} at most, in fp32"


def _cache(count: int, source: int) -> str:
    return f"{count:,} bytes ({count / source:.2f}× the source's)"


def _size(count: int) -> str:
    from diffattn.runs.disk import format_bytes

    return format_bytes(count)
