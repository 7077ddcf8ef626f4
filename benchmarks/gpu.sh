#!/bin/sh
# Check every method on CUDA, then time them beside the authors' programs.
#
#     benchmarks/gpu.sh IMAGES CLONE_OF_TIPI CLONE_OF_TENT
set -eu
python -c "import torch; print(torch.cuda.get_device_name())"
python -m pytest "$(dirname "$0")/../tests/conformance" -k cuda
for batch in 1 2 16 64; do
    echo "Batch $batch"
    python "$(dirname "$0")/cost.py" "$1" --tipi "$2" --tent "$3" \
        --device cuda --bfloat16 --batch-size "$batch"
done
