"""Each section's keys, with type, marks and default. The comment beside or above is the help."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Any

from omegaconf import MISSING

from .marks import (
    FIXED,
    MACHINE,
    STEERED,
    TEXT,
    BelowOne,
    Fraction,
    NonNegative,
    Only,
    Paths,
    Positive,
    Rule,
    Text,
    one_of,
    read_by,
    up_to,
)
from .packaged import packaged_options
from .task import FINETUNING_TASKS

MOST_STEPS = 10**9
SOURCE_KINDS = ("stdlib", "files", "hub", "tokens")
TRAINING_RECIPES = ("pretrain", "finetune")
BUILT_IN_OPTIMIZERS = ("adamw", "muon", "tuned")
NOT_A_KEY = {"omegaconf_ignore": True}

EVERY_RECIPE = read_by(*packaged_options("recipe"))
TRAINING = read_by(*TRAINING_RECIPES, "ablate", "prepare", "plan")  # the last two take its command
EVALUATE, GENERATE, PREDICT = read_by("evaluate"), read_by("generate"), read_by("predict")

HUB = Only("with data=hub", lambda job: job.reads("hub"))
FILES = Only("with data=files", lambda job: job.reads("files"))
COLUMNS = Only("with data=files or data=hub", lambda job: job.reads("files") or job.reads("hub"))
LABELS = Only("in fine-tuning", lambda job: job.training_recipe != "pretrain")
NO_VALID = Only("with no validation data", lambda job: not (job.data.valid or job.data.valid_split))
BPE = Only("with tokenizer=bpe", lambda job: job.tokenizer.kind == "bpe")
TUNED = Only("with optimizer=tuned", lambda job: job.optimizer.name == "tuned")
MUON = Only("with optimizer=muon or tuned", lambda job: job.optimizer.name in ("muon", "tuned"))
PLUGIN = Only("with a plugin's optimizer.name", lambda job: not job.optimizer.is_built_in)
WSD = Only("with optimizer.schedule=wsd", lambda job: job.optimizer.schedule == "wsd")
CLASSIFY = Only("with finetune.task=classify", lambda job: job.finetune.task == "classify")
HEAD = Only("in a task with a head", lambda job: job.finetune.task != "chat")
UNFROZEN = Only("without finetune.head_only", lambda job: not job.finetune.head_only)
SAMPLED = Only("with train.sampled_classes", lambda job: job.train.sampled_classes)
DISTRIBUTED = Only("with several devices or torchrun", lambda job: job.trainer.is_distributed)
GRAPHS = Only("on a GPU, without activation_checkpointing or fsdp", lambda job: job.cuda_graphs)


@dataclass(frozen=True)
class KernelSettings:
    default: Annotated[str, one_of("fused", "eager", "auto")] = MISSING  # set by `kernels=`
    scan: str | None = None  # the scan's own backend: fused, eager, auto or a plugin's
    swiglu: str | None = None  # likewise for the MLP's activation
    loss: str | None = None  # likewise for the cross-entropy
    softmax: str | None = None  # likewise for the pooled heads' attention and the softmax
    pointer: str | None = None  # likewise for the copy pointer
    pool: str | None = None  # likewise for mean pooling
    norm: str | None = None  # likewise for the RMS norm
    optimizer: str | None = None  # likewise for gradient clipping, AdamW and Muon

    def as_arguments(self) -> dict[str, str]:
        """For `kernels.select`."""
        return {"default": self.default, **self.per_op()}

    def per_op(self) -> dict[str, str]:
        return {op: own or self.default for op, own in vars(self).items() if op != "default"}


@dataclass(frozen=True)
class DataSettings:
    source: Annotated[str, one_of(*SOURCE_KINDS, "mixture")] = MISSING  # set by `data=`
    train: Paths = None  # files and tokens: a file, a folder, a glob or a list of them
    valid: Paths = None  # files and tokens: the same; without it, a part of `train` is held out
    valid_fraction: Annotated[float, up_to(0.5), NO_VALID] = 0.05  # the part held out
    # how that part is chosen: by a hash of the text, or by position, which keeps duplicates
    split: Annotated[str, one_of("content", "position")] = "content"
    # in any letter case; a number from 1 where header=false
    text_column: Annotated[str, TEXT, COLUMNS, GENERATE, PREDICT] = "text"
    label_column: Annotated[Text, LABELS] = None  # likewise, for classifiers; by default `label`
    label_separator: Text = None  # multilabel: between labels; by default , ; or |
    pair_column: Annotated[Text, PREDICT] = None  # not chat: the column of a second text
    max_tokens: Positive[int | None] = None  # stop reading after this many training tokens
    encoding: Annotated[Text, FILES, GENERATE, PREDICT] = None  # files: detected by default
    separator: Annotated[Text, FILES, GENERATE, PREDICT] = None  # CSV: detected; `tab` is a tab
    header: Annotated[bool, FILES, GENERATE, PREDICT] = True  # CSV: a row names the columns
    quoting: Annotated[bool, FILES, GENERATE, PREDICT] = True  # CSV: double quotes enclose cells
    name: Text = None  # hub: the dataset
    subset: Annotated[Text, HUB] = None  # hub: its configuration
    revision: Annotated[Text, HUB] = None  # hub: a branch, tag or commit
    train_split: Annotated[str, TEXT, HUB] = "train"  # hub: the split to train on
    valid_split: Annotated[Text, HUB] = None  # hub: without it, a part of `train_split` is held out
    # hub: read as far as the run's budget needs, or all of it, which is then shuffled as a whole
    read: Annotated[str, one_of("needed", "all"), HUB] = "needed"
    document_start: Annotated[Text, HUB] = None  # hub: a regex for the row that begins a document
    dtype: Annotated[str | None, one_of("uint16", "uint32")] = None  # tokens: of a raw .bin
    boundary_id: NonNegative[int | None] = None  # tokens: between documents; by default end-of-text
    sources: dict[str, Any] = field(default_factory=dict)  # mixture: NAME.weight, NAME.source, ...
    task: str = field(default="pretrain", metadata=NOT_A_KEY)  # that the records are read for
    # chat: whether they are read for an open model's template, which may take tools
    open_template: bool = field(default=False, metadata=NOT_A_KEY)

    @property
    def is_read_on_demand(self) -> bool:
        """Other tasks must see every record first, to know the labels or to pack them."""
        return self.source == "hub" and self.read == "needed" and self.task == "pretrain"


@dataclass(frozen=True)
class TokenizerSettings:
    kind: Annotated[str, one_of("bytes", "bpe", "pretrained")] = MISSING  # set by `tokenizer=`
    # bpe: the largest vocabulary
    vocab_size: Annotated[int, Rule("at least 257", lambda size: size >= 257), BPE] = 8192
    name: Text = None  # pretrained: a hub name, a tokenizer.json or its folder


@dataclass(frozen=True)
class OptimizerSettings:
    name: str = MISSING  # adamw, muon, tuned or a plugin's; set by `optimizer=`
    options: Annotated[dict[str, Any], PLUGIN] = field(default_factory=dict)  # a plugin's keywords
    lr: Annotated[Positive[float], STEERED] = 1e-3  # the peak learning rate, or auto
    matrix_lr_scale: Annotated[Positive[float], TUNED] = 3.33  # tuned: multiplies lr for Muon
    vector_lr_scale: Annotated[Positive[float], TUNED] = 1.67  # tuned: and for gains and biases
    beta1: BelowOne = 0.9  # AdamW's decay of the first moment
    beta2: BelowOne = 0.95  # AdamW's decay of the second moment
    momentum: Annotated[BelowOne, MUON] = 0.95  # Muon's momentum
    # Muon's iteration: 3 or 4 steps of Polar Express, or the 5 steps of torch's Muon
    newton_schulz: Annotated[str, one_of("express3", "express4", "jordan5"), MUON] = "express4"
    weight_decay: NonNegative[float] = 0.1  # on matrices only; or auto
    clip: Positive[float | None] = 1.0  # gradient clipping: the largest norm
    schedule: Annotated[str, one_of("cosine", "wsd")] = "cosine"  # wsd: warmup, stable, decay
    warmup_fraction: Fraction = 0.1  # the warmup's share of the steps
    decay_fraction: Annotated[Fraction, WSD] = 0.2  # wsd: the linear decay's share of the steps
    final_lr_fraction: Fraction = 0.1  # the last step's learning rate, as a share of lr

    @property
    def is_built_in(self) -> bool:
        return self.name in BUILT_IN_OPTIMIZERS


@dataclass(frozen=True)
class TrainSettings:
    # optimiser steps; the experiment sets this and other keys here
    steps: Annotated[int, up_to(MOST_STEPS)] = MISSING
    tokens: Annotated[int | None, up_to(10**15)] = None  # or: this many training tokens
    epochs: Annotated[float | None, up_to(10**6)] = None  # or: this many epochs
    # or: this many seconds of training, converted to steps by a short trial
    seconds: Annotated[float | None, up_to(10**8)] = None
    # or: this many hours of wall-clock time for the whole command
    hours: Annotated[float | None, up_to(10**4)] = None
    # a budget of time ends early after this many epochs; model=auto sets 4
    max_epochs: Annotated[float | None, up_to(10**6)] = None
    # the fewest steps of the default budget; ignored if you give a budget
    min_steps: Annotated[int | None, up_to(MOST_STEPS)] = None
    seq_len: Annotated[Positive[int], FIXED] = MISSING  # tokens per sequence
    # sequences per step, over all devices; or auto
    batch_size: Annotated[Positive[int], FIXED] = MISSING
    # sequences per forward and backward pass, for gradient accumulation; or auto
    micro_batch_size: Annotated[Any, MACHINE, EVALUATE] = None
    # sampled softmax: the classes that a training step scores; a number, auto, or null for all
    sampled_classes: Annotated[Any, FIXED] = "auto"
    # the fraction of the steps, at the end, that use the full softmax
    full_softmax_fraction: Annotated[Fraction, FIXED, SAMPLED] = 0.15
    # under DDP with cuda_graphs: sum the gradients in fp32, even where the run is in bf16 or fp8
    reduce_in_fp32: Annotated[bool, DISTRIBUTED] = False
    log_every: Positive[int] = MISSING  # steps between logged metrics
    validate_every: Positive[int] = MISSING  # steps between validations
    validations: Positive[int | None] = None  # or: this many in the run
    checkpoint_every: Positive[int] = MISSING  # steps between checkpoints; auto: ten minutes' worth
    keep_checkpoints: Positive[int] = 2  # older ones are deleted
    keep_best: bool | None = None  # the best model, in best/; by default if the data repeats
    final_model: Annotated[str, one_of("last", "best")] = "last"  # what model/ holds
    keep_every: Positive[int | None] = None  # also keep a model every so many steps, in models/
    validation_tokens: Positive[int | None] = MISSING  # caps validation per source; null for all
    # the unit of validation_tokens; bytes give every tokenizer the same text
    validation_unit: Annotated[str, one_of("bytes", "tokens")] = "bytes"
    # the text that a cap keeps: documents drawn from all of it, or its start
    validation_part: Annotated[str, one_of("drawn", "start"), EVALUATE] = "drawn"

    @property
    def rows_per_pass(self) -> int | None:
        """The micro-batch size, if it is given as a number."""
        return None if self.micro_batch_size == "auto" else self.micro_batch_size

    @property
    def time_budget(self) -> float | None:
        """In seconds, if the budget is one of time."""
        return 3600 * self.hours if self.hours else self.seconds

    def validation_interval(self, steps: int) -> int:
        """In a run of so many steps."""
        return math.ceil(steps / self.validations) if self.validations else self.validate_every


@dataclass(frozen=True)
class TrainerSettings:
    # auto takes a GPU if there is one; mps is for a Mac
    accelerator: Annotated[str, one_of("auto", "gpu", "cuda", "cpu", "mps"), EVERY_RECIPE] = "auto"
    devices: Positive[int] = 1  # per node
    num_nodes: Positive[int] = 1  # set by torchrun
    # DDP or FSDP; ddp_gloo lets ranks share a GPU
    strategy: Annotated[str, one_of("auto", "ddp", "ddp_gloo", "fsdp"), DISTRIBUTED] = "auto"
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
    # by default as wandb is set up
    mode: Annotated[str | None, one_of("online", "offline", "disabled"), EVERY_RECIPE] = None
    project: Annotated[str, TEXT] = "gatefuse"  # unless given, wandb's own setting comes first
    entity: Text = None  # the user or team
    group: Text = None  # shows runs together
    project_is_default: bool = field(default=False, metadata=NOT_A_KEY)


@dataclass(frozen=True)
class FinetuneSettings:
    task: Annotated[str, one_of(*FINETUNING_TASKS)] = "classify"  # what the model learns
    head_only: bool = False  # freeze all but the task's head
    label_smoothing: Annotated[BelowOne, CLASSIFY] = 0.0  # classify: label smoothing
    token_dropout: Annotated[BelowOne, HEAD] = 0.0  # not chat: the share of embeddings dropped
    # token_dropout skips each text's first token; false is only for resuming older runs
    keep_first_token: Annotated[bool, HEAD] = True
    # not chat: adversarial training (FGM), by the relative size of the embeddings' perturbation
    adversarial: Annotated[NonNegative[float], HEAD, UNFROZEN] = 0.0


@dataclass(frozen=True)
class PrepareSettings:
    recipe: Annotated[str, one_of(*TRAINING_RECIPES)] = "pretrain"  # what the tokens are for


@dataclass(frozen=True)
class PlanSettings:
    recipe: Annotated[str, one_of(*TRAINING_RECIPES)] = "pretrain"  # what is planned
    gpu: Text = None  # estimate for this GPU, such as H100, with no trial on this machine


@dataclass(frozen=True)
class GenerateSettings:
    max_new_tokens: Positive[int] = 128  # a text also ends at the end-of-text token
    temperature: NonNegative[float] = 0.8  # 0 is greedy
    top_k: Positive[int | None] = None  # sample among this many likeliest tokens
    top_p: Annotated[float | None, up_to(1)] = None  # nucleus sampling: the probability to keep
    min_p: Fraction = 0.0  # drop tokens less likely than this share of the likeliest one
    repetition_penalty: Positive[float] = 1.0  # above 1, penalises tokens that have occurred
    stop_strings: Paths = None  # a text also ends with this string, or with any of a list
    batch_size: Positive[int] = 64  # prompts at a time


@dataclass(frozen=True)
class EvaluateSettings:
    max_tokens: Positive[int | None] = None  # at most this many are scored; by default all
    max_position: Positive[int | None] = None  # of loss by position; by default 4 × trained length
    tasks: Paths = None  # of lm-evaluation-harness: names or YAML files, alone or in a list
    num_fewshot: NonNegative[int | None] = None  # tasks: few-shot examples; by default the task's
    limit: Positive[int | None] = None  # tasks: at most this many questions of each


@dataclass(frozen=True)
class PredictSettings:
    input: Paths = None  # a file, a folder, a glob or a list of them
    # by default what the model's head gives
    output: Annotated[str | None, one_of("labels", "values", "embeddings")] = None


@dataclass(frozen=True)
class AblateSettings:
    recipe: Annotated[str, one_of(*TRAINING_RECIPES)] = "pretrain"  # what each variant runs
    arms: list[str] | None = None  # the variants; by default eager, fused, on a GPU also +compile
    per_op: bool = False  # add fused with each op in turn switched to eager
    timing_steps: Positive[int] = 40  # every variant is timed over these first steps
    baseline: Text = None  # an earlier results.json; fail if a speedup has fallen since


@dataclass(frozen=True)
class BenchSettings:
    ops: list[str] | None = None  # the functions to time; by default all
    compiled: bool | None = None  # also time compiled eager; by default on a GPU
    rounds: Positive[int] = 5  # the median of this many timings is reported


@dataclass(frozen=True)
class CompareSettings:
    runs: Paths = None  # run folders, folders of them or globs, alone or in a list


@dataclass(frozen=True)
class DashboardSettings:
    results: Annotated[str, TEXT] = "runs"  # the folder searched for past ablations
