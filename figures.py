"""Draw the papers' figures from a finished run: python figures.py runs/demo

  stylised   images against their stylised forms over the rounds (DACS Fig. 3a)
  tsne       t-SNE of the features of source images, and of stylised ones (DACS Fig. 3b)
  attention  the highlighter's attention maps (StableFDG)
  curves     losses by round, and the entropies of Eq. 5
  matches    queries with their nearest gallery images, or images with their predicted classes

Pictures of real data fall under that data's terms, which often forbid redistribution.
"""

import importlib.util
import json
import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from augment import to_input, unnormalise
from checkpoint import load_file, load_private, writing
from dacs import SNAPSHOT_ROUNDS
from data import Loader, sources_of_clients
from domain import Domain, Sample
from errors import Parser, UserError
from images import Images
from layouts import read_domain
from progress import say
from reid_model import load_model
from scoring import Target, split_for_validation
from settings import Settings
from stm import STM

RIGHT, WRONG = "#0072b2", "#d55e00"


class NotInThisRun(UserError):
    pass


class Run:
    """A finished run, and the data it was made from."""

    def __init__(self, folder: Path, data_dir: str | None) -> None:
        self.folder, self.data_dir = folder, data_dir
        self.model = load_model(folder / "model.pt")
        saved = load_file(folder / "checkpoint.pt", "checkpoint")
        self.settings, self.metrics = Settings(**saved["settings"]), saved["metrics"]
        try:
            self.described = json.loads((folder / "result.json").read_text(encoding="utf-8"))["domains"]
        except (OSError, ValueError, KeyError) as error:
            raise UserError(f"{folder} has no readable result.json. Finish the run with --resume.") from error

    @cached_property
    def domains(self) -> list[Domain]:
        """The sources, then the target."""
        domains, s = [], self.settings
        for about in self.described:
            demo = self.folder.absolute() / "data" / about["name"]
            place = str(demo) if demo.is_dir() else about["name"] if self.data_dir else about["root"]
            domain = read_domain(place, Path(self.data_dir or "."), s.task, s.cuhk03)
            domain.name = about["name"]
            domains.append(domain)
        if s.holdout and s.task == "reid" and not domains[-1].splits["query"]:
            split_for_validation(domains[-1])
        return domains

    def pick(self, samples: Sequence[Sample], count: int) -> Tensor:
        """The pixels of some readable samples, evenly spaced."""
        images = Images([samples[i].path for i in spaced(len(samples), count)], self.settings.size)
        images.load(2**32)
        return torch.from_numpy(images.cache)

    def stms(self, source: int) -> dict[int, STM]:
        """By round, the STM of the first client of a source that has one in this checkpoint."""
        s = self.settings
        for client, its_source in enumerate(sources_of_clients(s.clients, len(s.sources))):
            private = load_private(self.folder / "checkpoint.pt", client) if its_source == source else {}
            if "snapshots" in private:
                states = {
                    r: state for r, state in zip(SNAPSHOT_ROUNDS, private["snapshots"], strict=True) if r < s.rounds
                }
                states[s.rounds] = torch.stack([private["stm.mu_hat"], private["stm.sigma_hat"]])
                stms = {round: STM(*state.shape[1:]) for round, state in states.items()}
                for round, (mu_hat, sigma_hat) in states.items():
                    stms[round].load_state_dict({"mu_hat": mu_hat, "sigma_hat": sigma_hat})
                return stms
        return {}


def spaced(total: int, count: int) -> list[int]:
    return np.linspace(0, total - 1, min(count, total)).astype(int).tolist()


def new_figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained")


def image_grid(run: Run, rows: int, columns: int) -> tuple[Any, Any]:
    height, width = run.settings.size
    figure = new_figure(max(columns * max(1.3 * width / height, 0.75), 4) + 0.3, rows * 1.45 + 0.7)
    axes = figure.subplots(rows, columns, squeeze=False)
    for axis in axes.flat:
        axis.set(xticks=[], yticks=[], frame_on=False)
    return figure, axes


def stylised(run: Run) -> Any:
    stms = {i: stm for i in range(len(run.settings.sources)) if (stm := run.stms(i))}
    if not stms:
        raise NotInThisRun("it needs a DACS run")
    figure, axes = image_grid(run, len(stms), 1 + max(map(len, stms.values())))
    for row, (source, by_round) in zip(axes, stms.items(), strict=True):
        x = to_input(run.pick(run.domains[source].splits["train"], 3)[-1:])
        pictures = {"original": x} | {f"round {round}": stm(x) for round, stm in by_round.items()}
        for axis, (title, picture) in zip(row, pictures.items(), strict=True):
            axis.imshow(unnormalise(picture)[0].clamp(0, 1).permute(1, 2, 0).numpy())
            axis.set_title(title if source == min(stms) else "", fontsize=8)
        row[0].set_ylabel(run.domains[source].name, fontsize=8)
    figure.suptitle("Each source's STM over the rounds", fontsize=10)
    return figure


def tsne(run: Run) -> Any:
    from sklearn.manifold import TSNE

    groups = {}
    for source, domain in enumerate(run.domains[:-1]):
        batches = to_input(run.pick(domain.splits["train"], 200)).split(32)
        groups[domain.name, source, "o"] = torch.cat([run.model(x) for x in batches])
        if stm := run.stms(source).get(run.settings.rounds):
            groups[f"{domain.name}, stylised", source, "x"] = torch.cat([run.model(stm(x)) for x in batches])
    features = torch.cat(list(groups.values())).numpy()
    points = TSNE(perplexity=min(30, (len(features) - 1) / 3), random_state=0).fit_transform(features)
    figure = new_figure(7, 4.6)
    axis = figure.subplots()
    parts = torch.from_numpy(points).split([len(group) for group in groups.values()])
    for (name, source, marker), part in zip(groups, parts, strict=True):
        axis.scatter(*part.numpy().T, s=12, c=f"C{source}", marker=marker, label=name, alpha=0.7, linewidths=0.8)
    axis.set(xticks=[], yticks=[], title="t-SNE of the final model's features")
    figure.legend(loc="outside right center", fontsize=8, frameon=False)
    return figure


def attention(run: Run) -> Any:
    extractor, target = run.model.extractor, run.domains[-1]
    if extractor.highlighter is None:
        raise NotInThisRun("it needs a StableFDG run with the highlighter")
    pixels = run.pick(target.splits.get("query") or target.splits["test"], 8)
    maps = extractor.highlighter.attention(extractor.maps(to_input(pixels)))
    maps = torch.nn.functional.interpolate(maps * maps[0].numel(), run.settings.size, mode="bilinear")
    figure, axes = image_grid(run, 2, len(pixels))
    for (above, below), image, weights in zip(axes.T, pixels.numpy(), maps.numpy(), strict=True):
        above.imshow(image)
        below.imshow(image.mean(2), cmap="gray")
        heat = below.imshow(weights[0], cmap="inferno", alpha=0.65, vmin=maps.min(), vmax=maps.max())
    figure.colorbar(heat, ax=axes[1], label="times uniform")
    figure.suptitle(f"The highlighter's attention on {target.name}", fontsize=10)
    return figure


def curves(run: Run) -> Any:
    if not run.metrics:
        raise NotInThisRun("the run has no rounds")
    entropies = {"H_G": "H(f_G(x))", "H_G_novel": "H(f_G(x'))", "H_L_novel": "H(f_L(x'))"}
    rounds = [[line[name] for name in entropies] for line in run.metrics if "H_G" in line]
    holds = f"Eq. 5 holds in {sum(a < b < c for a, b, c in rounds)} of {len(rounds)} rounds"
    panels = {
        "Losses": {"loss": "f_G on x", "novel": "f_G on x'", "expert": "f_L on x", "au": "L_au", "div": "L_div"},
        holds: entropies,
        "STM's distance from its start": {"stm_moved": "root mean square"},
    }
    panels = {title: names for title, names in panels.items() if names.keys() & run.metrics[-1].keys()}
    figure = new_figure(max(3.8 * len(panels), 5), 3.3)
    for axis, (title, names) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for name in (name for name in names if name in run.metrics[-1]):
            axis.plot(
                *zip(*((m["round"], m[name]) for m in run.metrics if name in m), strict=True), ".-", label=names[name]
            )
        axis.set(title=title, xlabel="round")
        axis.xaxis.get_major_locator().set_params(integer=True)
        axis.legend(fontsize=8, frameon=False)
    return figure


def mark(axis: Any, image: np.ndarray, right: bool, text: str = "") -> None:
    axis.imshow(image)
    axis.set_frame_on(True)
    axis.spines[:].set(color=RIGHT if right else WRONG, linewidth=3)
    axis.set_xlabel(f"{'✓' if right else '✗'} {text}".strip(), color=RIGHT if right else WRONG, labelpad=2)


def matches(run: Run) -> Any:
    s = run.settings
    target = Target(
        run.domains[-1], Loader(Settings(cache_gb=1, skip_bad=True), s.size), run.model.classes, s.any_camera
    )
    first, gallery = target.splits[0], target.splits[-1]
    chosen = spaced(len(first.samples), 4 if s.task == "reid" else 18)
    paths = [first.samples[i].path for i in chosen]
    if s.task != "reid":
        figure, axes = image_grid(run, -(-len(chosen) // 6), 6)
        for axis, i, predicted in zip(axes.flat, chosen, run.model.classify(paths), strict=False):
            mark(axis, first.images[i], predicted == first.samples[i].label, predicted)
        figure.suptitle(f"Predictions on {target.domain.name}", fontsize=10)
        return figure
    figure, axes = image_grid(run, len(chosen), 9)
    rankings = torch.cdist(run.model.embed(paths), run.model.embed(gallery.images)).argsort(1).tolist()
    for row, i, ranking in zip(axes, chosen, rankings, strict=True):
        query = first.samples[i]
        row[0].imshow(first.images[i])
        row[0].set_xlabel("query", labelpad=2)
        found = ((j, gallery.samples[j]) for j in ranking)
        counted = ((j, g) for j, g in found if (g.label, target.camera(g)) != (query.label, target.camera(query)))
        for axis, (j, sample) in zip(row[1:], counted, strict=False):
            mark(axis, gallery.images[j], sample.label == query.label)
    figure.suptitle(f"Queries of {target.domain.name} and their nearest gallery images", fontsize=10)
    return figure


FIGURES: dict[str, Callable[[Run], Any]] = {f.__name__: f for f in (stylised, tsne, attention, curves, matches)}


@torch.no_grad()
def draw(run: Run, names: Sequence[str] | None, out: Path) -> None:
    for name in names or FIGURES:
        try:
            figure = FIGURES[name](run)
        except NotInThisRun as reason:
            if names:
                raise UserError(f"cannot draw {name}: {reason}") from None
            say(f"no {name} figure: {reason}")
            continue
        if any("generated" in about["layout"] for about in run.described):
            figure.supxlabel("generated data", fontsize=8, color="gray")
        with writing(out):
            out.mkdir(parents=True, exist_ok=True)
            figure.savefig(out / f"{name}.png", dpi=110)
        print(out / f"{name}.png")


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(description=__doc__)
    parser.add_argument("run", type=Path, help="the folder of a finished run")
    parser.add_argument("--only", nargs="+", choices=FIGURES, help="(default: all that the run has)")
    parser.add_argument("--out", type=Path, help="(default: RUN/figures)")
    parser.add_argument("--data-dir", help="where the data is now (default: where the run found it)")
    args = parser.parse_args(argv)
    try:
        if not all(map(importlib.util.find_spec, ("matplotlib", "sklearn"))):
            raise UserError("figures need the plot extra: pip install matplotlib scikit-learn")
        draw(Run(args.run, args.data_dir), args.only, args.out or args.run / "figures")
    except UserError as error:
        say(f"error: {error}")
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
