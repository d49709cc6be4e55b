"""Resume a run that began in an earlier stored format, under the rules with which it began."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch_gd.config.data import Data
from torch_gd.config.run import Config
from torch_gd.system.storage import FORMAT_VERSION, make_corruption_error, read_json
from torch_gd.training.preparation import CV_VERSION

if TYPE_CHECKING:
    from torch_gd.tables.encoding.building import LoadedTable


@dataclass(frozen=True)
class RunOrigin:
    """The format in which a run began, and the column names that it stored."""

    format_version: int = FORMAT_VERSION
    column_names: list[str] | None = None
    cv_version: int = CV_VERSION  # of the folds and the grid of cross-validation

    @property
    def identity_fields(self) -> dict[str, Any]:
        """The entries of `run.json` that keep the origin when the file is written again."""
        fields = {"cv_version": self.cv_version}
        return fields if self.format_version == FORMAT_VERSION else fields | {"began_in_format": self.format_version}

    def adapt_config(self, config: Config) -> Config:
        """Apply this format's settings. Format 1 formed powers of 0/1 columns and had frequency weights."""
        if self.format_version > 1:
            return config
        model = config.model.model_copy(update={"binary_powers": True})
        train = config.train.model_copy(update={"frequency_weights": True})
        return config.model_copy(update={"model": model, "train": train})

    def load_table(self, data: Data, keeps_all_levels: bool) -> "LoadedTable":
        """Read the training table under the table rules of this format."""
        from torch_gd.tables.files import load_table
        from torch_gd.tables.migration import load_format_1_table, load_format_2_table

        if self.format_version == 1 and self.column_names:
            return load_format_1_table(data, self.column_names)
        if self.format_version == 2 and self.column_names:
            return load_format_2_table(data, self.column_names, keeps_all_levels)
        return load_table(data, None, keeps_all_levels)


def read_run_origin(directory: Path) -> RunOrigin:
    """Return the origin of the run in `directory`; for a new run, the current format."""
    path = directory / "run.json"
    if not path.exists():
        return RunOrigin()
    identity = read_json(path)
    try:
        format_version = identity.get("began_in_format", identity["format_version"])
        column_names = list(identity["data"][1] or []) if identity["command"] == "train" else None
        return RunOrigin(format_version, column_names, identity.get("cv_version", 1))
    except (KeyError, TypeError, IndexError) as error:
        raise make_corruption_error(path, error) from None
