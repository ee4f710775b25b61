"""Make the demo model: a tiny DeepSeek V4, trained on public-domain novels.

    python examples/train_demo prepare books data
    python examples/train_demo train data run --seconds 180
    python examples/train_demo export data run model
    python examples/train_demo evaluate model data/heldout.txt

Only `train` needs a GPU. `books` is a folder of .txt files with blank lines between paragraphs.
These commands fetch the ten that the packaged model was trained on, and that its README credits:

    mkdir books && cd books
    sudo apt install r-cran-janeaustenr
    for name in emma mansfieldpark northangerabbey persuasion prideprejudice sensesensibility; do
        Rscript -e "writeLines(janeaustenr::$name, 'austen-$name.txt')"
    done
    pip install nltk && python -m nltk.downloader -d ../nltk_data gutenberg
    cp ../nltk_data/corpora/gutenberg/{chesterton,edgeworth}-*.txt .
"""

import argparse
import os
from pathlib import Path

# A step is a few hundred CUDA graphs, and MLX raises an error if its cache of them overflows.
os.environ.setdefault("MLX_CUDA_GRAPH_CACHE_SIZE", "4000")
os.environ.setdefault("MLX_ENABLE_CACHE_THRASHING_CHECK", "0")

from corpus import prepare
from evaluate import evaluate
from export import export
from train import train


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="train_demo", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(required=True)

    def command(function, *paths):
        sub = commands.add_parser(function.__name__, help=function.__doc__.splitlines()[0])
        sub.set_defaults(function=function)
        for path in paths:
            sub.add_argument(path, type=Path)
        return sub.add_argument

    command(prepare, "books", "data")
    option = command(train, "data", "run")
    option("--seconds", type=float, default=180, help="time to train, after the first step")
    option("--epochs", type=float, default=14, help="finish sooner if this many passes fit")
    option("--batch", type=int, default=12, help="sequences in a step")
    option("--length", type=int, default=1024, help="tokens in a sequence; a multiple of 128")
    option("--rate", type=float, default=1.0, help="multiplies every learning rate")
    option("--dropout", type=float, default=0.15, help="reached in the sixth pass over the text")
    option("--heldout-batches", type=int, default=3, help="batches in each held-out check")
    option("--compile", action="store_true", help="fuse kernels; slow to start on CUDA")
    command(export, "data", "run", "folder")
    option = command(evaluate, "folder", "text")
    option("--windows", type=int, default=8, help="sequences, spread evenly over the text")
    option("--length", type=int, default=1024, help="tokens in a sequence")

    arguments = vars(parser.parse_args())
    arguments.pop("function")(**arguments)


if __name__ == "__main__":
    main()
