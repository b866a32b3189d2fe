"""What a layout reader returns: a domain's labelled images, with what was noticed on the way."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple


class Sample(NamedTuple):
    path: str
    label: str  # an identity, or a class
    camera: str = ""  # empty when unknown


def natural(text: str) -> list[str | int]:
    """A sort key that ignores case and puts 2 before 10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", text.casefold()))]


@dataclass
class Domain:
    """Re-ID splits are train, query and gallery; classification splits are train and test. Any may be empty."""

    root: Path
    layout: str
    task: str
    splits: dict[str, list[Sample]]
    name: str = ""
    notes: list[str] = field(default_factory=list)
    misnamed: list[str] = field(default_factory=list)  # images whose names say no identity or class
    unreadable: list[str] = field(default_factory=list)
    task_is_a_guess: bool = False
    doubt: str = ""  # why this reading is implausible; `read_domain` then refuses it
    lists: list[Path] = field(default_factory=list)  # the split lists that were used
    # Its own validation split, if it has one. For re-ID these images are in `splits["train"]` too; for classes, not.
    validation: list[Sample] = field(default_factory=list)

    def cameras(self) -> set[str]:
        """The cameras recorded for the query and the gallery. It is empty if the data does not say them."""
        return {sample.camera for split in ("query", "gallery") for sample in self.splits.get(split, ())} - {""}

    def counts(self) -> dict[str, int]:
        labels = {sample.label for sample in self.splits["train"]}
        counts = {split: len(samples) for split, samples in self.splits.items()}
        return counts | {"train_identities" if self.task == "reid" else "classes": len(labels)}

    def summary(self) -> dict[str, Any]:
        """For `result.json`."""
        skipped = self.misnamed + self.unreadable
        about = {"name": self.name, "root": str(self.root.absolute()), "layout": self.layout, **self.counts()}
        return about | {"notes": self.notes, "skipped_images": len(skipped), "skipped": skipped}

    def __str__(self) -> str:
        counts = ", ".join(f"{count:,} {what.replace('_', ' ')}" for what, count in self.counts().items() if count)
        skipped = len(self.misnamed) + len(self.unreadable)
        notes = self.notes + ([f"skipped {skipped:,} bad images"] if skipped else [])
        return "\n  ".join([f"{self.name}: {self.layout} at {self.root}", counts, *notes])
