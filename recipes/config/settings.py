"""Every key of the command line, with its type, its default and its line of help."""

from dataclasses import asdict, dataclass, field, is_dataclass
from typing import Any, get_type_hints

from omegaconf import MISSING

from ...models.config import ModelConfig

BUDGETS = ("train.steps", "train.tokens", "train.epochs", "train.seconds")
GROUPS = ("kernels", "model", "data", "tokenizer", "optimizer")  # each sets its own section
ARCHITECTURE_KEYS = ["mixers", "attention_scale", "embedding_norm", "zero_init"]
ARCHITECTURE_KEYS += ["pooled_every", "pooled_kind", "pooled_chunk", "pooled_window"]
# Groups that are stored by name, with the keys that choosing another option replaces.
PRESETS = {
    "recipe": (),
    "experiment": ("model", "tokenizer", "optimizer", "train"),
    "architecture": tuple(f"model.{key}" for key in ARCHITECTURE_KEYS),
}
TRAINING_RECIPES = ("pretrain", "finetune")
NOT_A_KEY = {"omegaconf_ignore": True}


@dataclass(frozen=True)
class KernelSettings:
    default: str = MISSING  # fused, eager or auto; set by `kernels=`
    scan: str | None = None  # the scan's own backend: fused, eager, auto or a plugin's
    swiglu: str | None = None  # likewise for the MLP's activation
    loss: str | None = None  # likewise for the cross-entropy
    softmax: str | None = None  # likewise for the pooled heads' attention
    pool: str | None = None  # likewise for the means
    norm: str | None = None  # likewise for the RMS norm
    optimizer: str | None = None  # likewise for clipping, AdamW and Muon

    def as_arguments(self) -> dict[str, str]:
        """For `kernels.select`."""
        return {"default": self.default, **self.per_op()}

    def per_op(self) -> dict[str, str]:
        return {op: own or self.default for op, own in vars(self).items() if op != "default"}


@dataclass(frozen=True)
class DataSettings:
    source: str = MISSING  # stdlib, files, hub, tokens or mixture; set by `data=`
    train: Any = None  # files and tokens: a file, a folder, a glob or a list of them
    valid: Any = None  # files and tokens: the same; without it, a part of `train` is held out
    valid_fraction: float = 0.05  # the part held out
    text_column: str = "text"  # in any letter case; a number from 1 where header=false
    label_column: str | None = None  # likewise, for classifiers; by default `label`
    label_separator: str | None = None  # multilabel: between labels; by default , ; or |
    pair_column: str | None = None  # classify, multilabel and regress: the column of a second text
    max_tokens: int | None = None  # stop reading after this many training tokens
    encoding: str | None = None  # files: detected by default
    separator: str | None = None  # CSV and TSV: detected by default; `tab` is a tab
    header: bool = True  # CSV and TSV: whether a row names the columns
    quoting: bool = True  # CSV and TSV: whether double quotes enclose cells
    name: str | None = None  # hub: the data set
    subset: str | None = None  # hub: its configuration
    revision: str | None = None  # hub: a branch, tag or commit
    train_split: str = "train"  # hub: the split to train on
    valid_split: str | None = None  # hub: without it, a part of `train_split` is held out
    document_start: str | None = None  # hub: join rows, up to one that this regex matches whole
    dtype: str | None = None  # tokens: uint16 or uint32 for a raw .bin; detected by default
    boundary_id: int | None = None  # tokens: the id between documents; by default end-of-text
    sources: dict[str, Any] = field(default_factory=dict)  # mixture: NAME.weight, NAME.source, ...
    task: str = field(default="pretrain", metadata=NOT_A_KEY)  # that the records are read for


@dataclass(frozen=True)
class TokenizerSettings:
    kind: str = MISSING  # bytes, bpe or pretrained; set by `tokenizer=`
    vocab_size: int = 8192  # bpe: at most this many tokens
    name: str | None = None  # pretrained: a hub name, a tokenizer.json or its folder


@dataclass(frozen=True)
class OptimizerSettings:
    name: str = MISSING  # adamw, muon, tuned or a plugin's; set by `optimizer=`
    options: dict[str, Any] = field(default_factory=dict)  # keywords for a plugin's optimiser
    lr: float = 1e-3  # the peak learning rate
    matrix_lr_scale: float = 3.33  # tuned: Muon's rate, as a multiple of lr
    vector_lr_scale: float = 1.67  # tuned: that of gains and biases
    beta1: float = 0.9  # AdamW's decay of the gradient's mean
    beta2: float = 0.95  # AdamW's decay of its square
    momentum: float = 0.95  # Muon's momentum
    weight_decay: float = 0.1  # on matrices only
    clip: float | None = 1.0  # the largest gradient norm
    schedule: str = "cosine"  # after warm-up: cosine, or wsd (stable, then a linear decay)
    warmup_fraction: float = 0.1  # the warm-up's share of the steps
    decay_fraction: float = 0.2  # wsd: the decay's share of the steps
    final_lr_fraction: float = 0.1  # of lr, at the last step


@dataclass(frozen=True)
class TrainSettings:
    steps: int = MISSING  # optimiser steps; the experiment sets this and other keys here
    tokens: int | None = None  # or: as many steps as train on this many tokens
    epochs: float | None = None  # or: as many as read the data this often
    seconds: float | None = None  # or: as many as take this long, timed in a short trial
    min_steps: int | None = None  # a floor under the default budget; a typed budget lifts it
    seq_len: int = MISSING  # tokens per row
    batch_size: int = MISSING  # rows per step, over all devices
    micro_batch_size: Any = None  # rows per pass, or auto; by default a device's whole share
    log_every: int = MISSING  # steps between rows of metrics
    validate_every: int = MISSING  # steps between validations
    validations: int | None = None  # or: this many in the run
    checkpoint_every: int = MISSING  # steps between checkpoints
    keep_checkpoints: int = 2  # older ones are deleted
    keep_best: bool = False  # also keep the model of the lowest validation loss, in best/
    final_model: str = "last"  # what model/ holds: the last step, or the best validation
    keep_every: int | None = None  # also keep a model every so many steps, in models/step-N/
    validation_tokens: int | None = MISSING  # the most scored, of each source; null for all

    @property
    def rows_per_pass(self) -> int | None:
        """None unless it is a given number."""
        return None if self.micro_batch_size == "auto" else self.micro_batch_size


@dataclass(frozen=True)
class TrainerSettings:
    accelerator: str = "auto"  # auto, gpu, cpu, or on a Mac mps
    devices: int = 1  # per node
    num_nodes: int = 1  # set by torchrun
    strategy: str = "auto"  # auto, ddp or fsdp; ddp_gloo lets ranks share a GPU
    under_torchrun: bool = field(default=False, metadata=NOT_A_KEY)

    @property
    def world_size(self) -> int:
        return self.devices * self.num_nodes

    @property
    def is_distributed(self) -> bool:
        """A lone rank that names a strategy takes the path of several, to try it or to time it."""
        return self.world_size > 1 or (self.under_torchrun and self.strategy != "auto")

    @property
    def shards(self) -> bool:
        return self.strategy == "fsdp" and self.is_distributed


@dataclass(frozen=True)
class WandbSettings:
    mode: str | None = None  # online, offline or disabled; by default as wandb is set up
    project: str = "gatefuse"  # unless typed, it yields to a project in wandb's own settings
    entity: str | None = None  # the user or team
    group: str | None = None  # shows runs together
    project_is_default: bool = field(default=False, metadata=NOT_A_KEY)


@dataclass(frozen=True)
class FinetuneSettings:
    task: str = "classify"  # classify, multilabel, regress or chat
    head_only: bool = False  # freeze all but the task's head
    label_smoothing: float = 0.0  # classify: the share of a label that is spread over all classes
    token_dropout: float = 0.0  # not chat: the share of tokens whose embedding is dropped
    adversarial: float = 0.0  # not chat: a second pass moves embeddings by this share of their size


@dataclass(frozen=True)
class PrepareSettings:
    recipe: str = "pretrain"  # what the tokens are for: pretrain, or finetune, which reads labels


@dataclass(frozen=True)
class GenerateSettings:
    max_new_tokens: int = 128  # a text also ends at the end-of-text token
    temperature: float = 0.8  # 0 is greedy
    top_k: int | None = None  # sample among this many likeliest tokens
    top_p: float | None = None  # and among the fewest whose probabilities reach this sum
    batch_size: int = 64  # prompts at a time


@dataclass(frozen=True)
class EvaluateSettings:
    max_tokens: int | None = None  # at most this many are scored; by default all
    max_position: int | None = None  # of loss by position; by default 4 times the trained length
    tasks: Any = None  # of lm-evaluation-harness: names or YAML files, alone or in a list
    num_fewshot: int | None = None  # tasks: examples before each question; by default the task's
    limit: int | None = None  # tasks: at most this many questions of each


@dataclass(frozen=True)
class PredictSettings:
    input: Any = None  # a file, a folder, a glob or a list of them
    output: str | None = None  # labels, values or embeddings; by default what the head gives


@dataclass(frozen=True)
class AblateSettings:
    recipe: str = "pretrain"  # what the arms do: pretrain or finetune
    arms: list[str] | None = None  # by default eager and fused, on a GPU also with +compile
    per_op: bool = False  # add fused with each op in turn switched to eager
    timing_steps: int = 40  # every arm is timed over these first steps
    baseline: str | None = None  # an earlier results.json; fail if a speedup has fallen since


@dataclass(frozen=True)
class BenchSettings:
    ops: list[str] | None = None  # the functions to time; by default all
    compiled: bool | None = None  # also time compiled eager; by default on a GPU
    rounds: int = 5  # the median of this many timings is reported


@dataclass(frozen=True)
class CompareSettings:
    runs: Any = None  # run folders, folders of them or globs, alone or in a list


@dataclass(frozen=True)
class DashboardSettings:
    results: str = "runs"  # the folder searched for past ablations


@dataclass(frozen=True)
class Settings:
    recipe: str = MISSING  # what to do
    experiment: str = MISSING  # a model, a tokenizer, an optimiser and a batch that go together
    architecture: str = "gated"  # the kinds of layer; sets model.* keys
    plugins: Any = None  # files or modules that register mixers or backends; never read from a file
    kernels: KernelSettings = field(default_factory=KernelSettings)
    compile: bool = False  # torch.compile on each layer and on the loss
    cuda_graphs: bool = False  # replay a step's passes, and Muon, as graphs; on a GPU only
    activation_checkpointing: bool = False  # less memory, more time; turns cuda_graphs off
    profile: bool = False  # trace a few steps, and print their time by kernel
    precision: str | None = None  # bf16, fp16, fp32 or fp8; by default bf16 on a GPU, else fp32
    model: ModelConfig = MISSING
    data: DataSettings = field(default_factory=DataSettings)
    tokenizer: TokenizerSettings = field(default_factory=TokenizerSettings)
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    trainer: TrainerSettings = field(default_factory=TrainerSettings)
    wandb: WandbSettings = field(default_factory=WandbSettings)
    finetune: FinetuneSettings = field(default_factory=FinetuneSettings)
    prepare: PrepareSettings = field(default_factory=PrepareSettings)
    generate: GenerateSettings = field(default_factory=GenerateSettings)
    evaluate: EvaluateSettings = field(default_factory=EvaluateSettings)
    predict: PredictSettings = field(default_factory=PredictSettings)
    ablate: AblateSettings = field(default_factory=AblateSettings)
    bench: BenchSettings = field(default_factory=BenchSettings)
    compare: CompareSettings = field(default_factory=CompareSettings)
    dashboard: DashboardSettings = field(default_factory=DashboardSettings)
    seed: int = 0  # of the weights, the batches and sampling
    run_dir: str | None = None  # by default a new folder under runs/; an existing run resumes
    cache_dir: str | None = None  # for tokenised text; by default gatefuse in the user's cache
    checkpoint: str | None = None  # a model folder, a checkpoint file or a run folder
    prompt: str | None = None  # the text to continue or answer; with none, a chat model converses
    prompt_file: str | None = None  # or: a text file, or a file with a prompt a record
    config: str | None = None  # a YAML file of settings, such as a run's config.yaml
    typed: tuple[str, ...] = field(default=(), metadata=NOT_A_KEY)  # every override, a file's too
    command: tuple[str, ...] = field(default=(), metadata=NOT_A_KEY)  # those that the user gave
    extras: dict[str, Any] = field(default_factory=dict, metadata=NOT_A_KEY)  # keys added with `+`
    in_sweep: bool = field(default=False, metadata=NOT_A_KEY)

    @property
    def training_recipe(self) -> str | None:
        """What this job trains with, be it through an ablation; None if it does not train."""
        recipe = self.ablate.recipe if self.recipe == "ablate" else self.recipe
        return recipe if recipe in TRAINING_RECIPES else None

    @property
    def autocast(self) -> str:
        """The precision of all that is not in fp8."""
        return "bf16" if self.precision == "fp8" else str(self.precision)

    @property
    def device(self) -> str:
        return "cuda" if self.trainer.accelerator == "gpu" else self.trainer.accelerator

    def as_dict(self) -> dict[str, Any]:
        """The keys as they are stored and logged."""
        values = asdict(self)
        for name in ("config", "typed", "command", "extras", "in_sweep"):
            del values[name]
        del values["wandb"]["project_is_default"], values["data"]["task"]
        del values["trainer"]["under_torchrun"]
        return values

    def with_extras(self) -> dict[str, Any]:
        values = self.as_dict()
        for key, value in self.extras.items():
            section, _, name = key.rpartition(".")
            values.get(section, values)[name] = value
        return values


SECTIONS = {name: kind for name, kind in get_type_hints(Settings).items() if is_dataclass(kind)}
