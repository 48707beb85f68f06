#!/usr/bin/env python3
"""Opens troupe's pages in headless Chromium, and tries their tooltips and their zoom."""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# Appended to a page. It uses the first timeline as a person would, and leaves its verdict in the title.
USER = """<script>
try {
  const must = (holds, what) => { if (!holds) throw new Error(what); };
  const chart = document.querySelector("#timelines canvas");
  const { left, top, width } = chart.getBoundingClientRect();
  const point = (type, x, Kind = PointerEvent) =>
    chart.dispatchEvent(new Kind(type, { clientX: left + x, clientY: top + 5, bubbles: true }));
  const whole = chart.toDataURL();
  must(document.querySelector("#findings").textContent.length > 40, "there are no findings");
  must(document.querySelectorAll("#memory canvas").length === data.devices.length, "memory");
  must(document.scripts.length === 3 && !document.images.length, "a name became markup");
  const began = performance.now();
  point("pointerdown", 74), point("pointermove", 74 + width / 50), point("pointerup", 0);
  point("pointerleave", 0), repaint();
  must(chart.toDataURL() !== whole, "dragging does not zoom");
  point("dblclick", 200, MouseEvent);
  must(chart.toDataURL() === whole, "a double click does not go back");
  const milliseconds = (performance.now() - began) / 4;
  const { end } = shown.rows[0].bars[0];
  look(0, end);
  point("pointermove", xOf(end / 2, width));
  must(document.querySelector("#tooltip").textContent.startsWith("0F0 on"), "no tooltip");
  document.title = `passed; drawn in ${Math.round(milliseconds)} ms`;
} catch (error) {
  document.title = `failed: ${error.message}`;
}
</script>"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chromium", default="chromium")
    parser.add_argument("--troupe", default=ROOT / "build/release/troupe")
    parser.add_argument("pages", nargs="*", type=Path, help="further pages to try")
    flags = parser.parse_args()
    image = ROOT / "tests/cli/data/image"
    job = [f"{image}.onnx", "--data", f"{image}.npz", "--devices", "cpu,cpu", "--quiet"]
    commands = {
        "train": ["train", *job, "--steps", "5", "--no-save"],
        "plan": ["plan", *job, "--train"],
        "schedule": ["schedule", "zb-v", "--ranks", "32", "--micro-batches", "256"],
    }
    verdicts = []
    with tempfile.TemporaryDirectory() as folder:
        pages = [Path(folder, f"{name}.html") for name in commands]
        for page, command in zip(pages, commands.values(), strict=True):
            subprocess.run([flags.troupe, *command, "--html", page], check=True, capture_output=True)
        for page in pages + flags.pages:
            used = Path(folder, "used.html")
            used.write_text(page.read_text() + USER)
            browse = ["--headless", "--no-sandbox", "--window-size=1280,900", "--dump-dom"]
            result = subprocess.check_output(
                [flags.chromium, *browse, f"--user-data-dir={folder}", used.as_uri()],
                text=True,
                stderr=subprocess.DEVNULL,
            )
            verdicts.append(re.findall("<title>(.*?)</title>", result)[0])
            print(f"{page.name}: {verdicts[-1]}")
    sys.exit(not all(verdict.startswith("passed") for verdict in verdicts))


if __name__ == "__main__":
    main()
