"""Rank a folder of crops against a query image. Prints the distance and the path of each, nearest first.

python examples/search.py runs/demo/model.pt QUERY.jpg runs/demo/data/demo-park/bounding_box_test

It embeds the whole folder each time. deploy/search.py keeps an index instead: see docs/search.md.
"""

import sys
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parent.parent))  # the checkout

from errors import Parser, UserError
from images import sources_of
from reid_model import TrainedModel, load_model
from settings import COUNT


def search(model: TrainedModel, query: Path, folder: Path) -> list[tuple[float, Any]]:
    crops = sources_of(folder)
    distances, order = (model.embed(crops) - model.embed(query)).norm(dim=1).sort(stable=True)
    return [(distance, crops[i]) for distance, i in zip(distances.tolist(), order.tolist(), strict=True)]


if __name__ == "__main__":
    parser = Parser(description=__doc__)
    parser.add_argument("model", type=Path, help="a run's model.pt")
    parser.add_argument("query", type=Path, help="an image")
    parser.add_argument("folder", type=Path, help="the crops, at any depth")
    parser.add_argument("--top", type=COUNT, default=10, help="how many to print (default: 10)")
    parser.add_argument("--method", help="the method's file, if the network is its own")
    args = parser.parse_args()
    if not (args.query.is_file() and args.folder.is_dir()):
        parser.error(f"{args.query} must be an image file, and {args.folder} a folder")
    try:
        ranking = search(load_model(args.model, method=args.method), args.query, args.folder)
    except UserError as error:
        parser.exit(2, f"error: {error}\n")
    for distance, path in ranking[: args.top]:
        print(f"{distance:.4f}\t{path}")
