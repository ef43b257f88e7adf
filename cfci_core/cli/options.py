"""Typer options and arguments that several commands use."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cfci_core.cases.options import ProtocolName
from cfci_core.labels import Convention

Cases = Annotated[list[Path], Argument(help="Case folders, or folders of cases.", metavar="CASE...")]
Out = Annotated[Path, Option("--out", "-o", help="The output folder.")]
OptionalOut = Annotated[Path | None, Option("--out", "-o", help="A folder for CSV, JSON and plots.")]
Model = Annotated[str, Option(help="A bundled model's name, a model file, or the authors' .pkl.")]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.")]
Protocol = Annotated[ProtocolName, Option(help="paper: the authors' exact test pipeline.")]
Flips = Annotated[int | None, Option(help="Mirrored passes: 1, 2, 4 or 8. More is slower and better.")]
AllowMissing = Annotated[
    bool, Option("--allow-missing", help="Segment any set of scans with FLAIR, or the three others.")
]
Insist = Annotated[bool, Option("--insist", help="Go on even if the scans fail the input checks.")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace other results. Corrected or accepted ones move to superseded/.")
]
ReferenceLabels = Annotated[
    Convention | None, Option("--labels", help="The label files' values, if their layout does not tell.")
]
Recipe = Annotated[str, Option(help="A bundled recipe's name, or a TOML file.")]
Set = Annotated[list[str] | None, Option("--set", help="Override a recipe key: network.scff=false.")]
Steps = Annotated[int | None, Option(min=1, help="Replaces the recipe's budget.")]
Validation = Annotated[
    list[Path] | None, Option("--val", help="Validation cases; may be repeated. Else a fold is held out.")
]
SamePatients = Annotated[Path | None, Option(help="A table whose rows name cases that are one patient's.")]
BrainMasks = Annotated[Path | None, Option(help="A folder of <case>_brain_mask.nii.gz, to use as they are.")]
Fold = Annotated[int, Option(min=0, help="The fold to hold out.")]
Folds = Annotated[int, Option(min=1, help="How many folds, by patient. 1 holds nothing out.")]
Cache = Annotated[Path | None, Option(help="Where normalised cases are kept, about 55 MB each.")]
Workers = Annotated[
    int | None,
    Option(min=0, help="Processes that make batches, where no CUDA card does. Default: by the cores."),
]
Compile = Annotated[bool, Option("--compile", help="Use torch.compile and CUDA graphs, for long runs.")]
PostTreatment = Annotated[
    bool | None,
    Option(
        "--post-treatment/--untreated",
        help="A post-treatment scan: favour a resection cavity over necrosis, and withhold expected Dice and "
        "intervals. Default: after a first visit.",
    ),
]
WrittenLabels = Annotated[
    Convention, Option(help="NCR/ED/ET as 1/2/4 (brats2020), 1/2/3 (brats2023), 2/1/3 (decathlon) or 1/1/1.")
]
