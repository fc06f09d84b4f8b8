"""The options that jobs of several folders have."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from .declaring import Options, PathLike, parse_overrides

BatchSize = Annotated[int, "Rows at a time, or fewer if they have more than 512 tokens."]
Split = Annotated[str, "train, validation or test, of a benchmark or a data set."]


@dataclass
class ModelOptions(Options):
    model: Annotated[PathLike, "A model folder or Hub id."]


@dataclass(kw_only=True)
class PrecisionOptions(Options):
    int8: Annotated[bool, "Multiply in 8-bit integers on the CPU: faster, and slightly less exact."] = False
    bf16: Annotated[bool, "Multiply in bfloat16, on a processor or GPU that has instructions for it."] = False


@dataclass(kw_only=True)
class EncodingOptions(Options):
    encoding: Annotated[str | None, "The text files' encoding, such as cp1252. By default UTF-8."] = None


@dataclass(kw_only=True)
class FileOptions(EncodingOptions):
    header: Annotated[bool | None, "Whether there is a header, if the file leaves that open."] = None
    dialect: Annotated[str | None, "A table's form: comma, semicolon, bar, tab or unquoted-tab."] = None


@dataclass(kw_only=True)
class DatasetOptions(FileOptions):
    dataset_name: Annotated[str | None, "A Hub data set, in place of files."] = None
    dataset_config_name: Annotated[str | None, "Its configuration."] = None

    def __post_init__(self) -> None:
        if self.dataset_config_name and not self.dataset_name:
            raise ValueError("--dataset-config-name needs --dataset-name.")


if TYPE_CHECKING:  # A training job also takes Trainer's arguments. They reach it through its `Run`.
    from transformers import TrainingArguments

    @dataclass(kw_only=True)
    class TrainerKeywords(TrainingArguments):
        output_dir: Any
        resume_from_checkpoint: Any = None
else:
    TrainerKeywords = object


@dataclass(kw_only=True)
class RunOptions(DatasetOptions, TrainerKeywords):
    output_dir: Annotated[PathLike, "Where the model and its checkpoints go."]
    model: Annotated[PathLike | None, "Go on from this model folder or Hub id."] = None
    preset: Annotated[str | None, "Start from scratch instead, as with xlnet-tiny or transfo-xl-tiny."] = None
    config_overrides: Annotated[Mapping[str, Any] | str | None, "Changes to the config: n_layer=4,dropout=0.2."] = None
    public: Annotated[bool, "With --push-to-hub, make a new repository public. By default it is private."] = False
    overwrite_output_dir: Annotated[bool, "Replace an earlier run there, once the new one is saved."] = False

    @property
    def overrides(self) -> dict[str, Any]:
        given = self.config_overrides
        return parse_overrides(given) if isinstance(given, str) else dict(given or {})
