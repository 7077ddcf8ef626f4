"""Time tipi's corruptions against imagecorruptions-imaug's, interleaved, on one thread.

python -m venv /tmp/rival && /tmp/rival/bin/pip install imagecorruptions-imaug
PYTHONPATH=src /tmp/rival/bin/python benchmarks/corruption_speed.py PHOTOS
"""

import argparse
import os
import time
from pathlib import Path

THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")
SIZE = (224, 224)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the 15 corruptions at 224 px.")
    parser.add_argument("folder", type=Path, help="a folder of images")
    parser.add_argument("--images", type=int, default=10, help="how many to use")
    arguments = parser.parse_args()

    # The libraries read these when they are imported.
    os.environ.update(dict.fromkeys(THREAD_LIMITS, "1"))
    import cv2
    import imagecorruptions
    import numpy as np
    from PIL import Image

    from tipi.data.corruptions import CORRUPTIONS, SEVERITIES, corrupt
    from tipi.data.images import list_images, read_image

    cv2.setNumThreads(1)
    files = list_images(arguments.folder)[: arguments.images]
    if not files:
        parser.error(f"{arguments.folder} holds no images")
    images = [np.array(Image.fromarray(read_image(file)).resize(SIZE)) for file in files]
    rng = np.random.default_rng(0)
    rivals = (
        lambda pixels, name, severity: corrupt(pixels, name, severity, rng),
        lambda pixels, name, severity: imagecorruptions.corrupt(pixels, severity, name),
    )

    def milliseconds(name, images):
        """Each side's mean processor time for one image, over all severities."""
        spent = np.zeros(2)
        for pixels in images:
            for severity in SEVERITIES:
                for side, run in enumerate(rivals):
                    start = time.process_time()
                    run(pixels, name, severity)
                    spent[side] += time.process_time() - start
        return 1000 * spent / (len(images) * len(SEVERITIES))

    def show(name, ours, theirs):
        print(f"{name:<20}{ours:9.2f}{theirs:10.2f}{theirs / ours:7.1f}", flush=True)

    # Neither their compilation nor the drawing of our sheets of ice is timed.
    milliseconds("glass_blur", images[:1])
    milliseconds("frost", images[:1] * 6)
    print(f"{len(images)} images of 224 px at 5 severities")
    print(f"{'corruption':<20}{'tipi ms':>9}{'imaug ms':>10}{'ratio':>7}")
    total = np.zeros(2)
    for name in CORRUPTIONS:
        each = milliseconds(name, images)
        total += each
        show(name, *each)
    show("all 15", *total)


if __name__ == "__main__":
    main()
