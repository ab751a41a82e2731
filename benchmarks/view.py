"""The size of the page of maps for a long text, and the time that it takes to redraw in Chromium."""

import argparse
import statistics
import tempfile
from pathlib import Path

import diffattn
from benchmarks.browser import chromium
from diffattn.data.encoding import Encoder
from diffattn.evaluation.settings import SAMPLE_TEXT
from diffattn.weights.opening import open_model

# From a change of layer and head until the frame after the one that shows it.
REDRAW = """async (n) => {
  const started = performance.now();
  for (const id of ["layer", "head"]) {
    const select = document.getElementById(id);
    select.selectedIndex = n % select.length;
  }
  document.querySelector("form").dispatchEvent(new Event("change"));
  await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  return performance.now() - started;
}"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--tokens", type=int, default=2000)
    options = parser.parse_args()
    encoder = Encoder(open_model(options.models[0]).tokenizer)
    text = encoder.decode(
        encoder.tokens(SAMPLE_TEXT.read_text("utf-8") * (1 + options.tokens // 1000))[: options.tokens]
    )
    with tempfile.TemporaryDirectory() as scratch, chromium() as browser:
        result = diffattn.view(options.models, text, Path(scratch) / "view")
        (page := browser.new_page()).goto(result.page.as_uri())
        page.wait_for_timeout(1000)  # for the first drawing, which belongs to loading
        times = [page.evaluate(REDRAW, n) for n in range(30)]
        print(f"{result.tokens:,} tokens, {len(result.queries)} queries: {result.page.stat().st_size / 1e6:.1f} MB")
        print(f"A redraw takes {statistics.median(times):.0f} ms at the median, and {max(times):.0f} ms at most.")


if __name__ == "__main__":
    main()
