"""Which keys a job reads. A typed one that it does not read is named, and is not checked."""

from ..base.terminal import note
from .arguments import by_key, within
from .mixtures import sources_of
from .settings import Settings

TRAINING = "model architecture train optimizer trainer compile cuda_graphs tokenizer profile"
TRAINING += " activation_checkpointing finetune data cache_dir wandb checkpoint"
FILE_KEYS = "data.text_column data.encoding data.separator data.header data.quoting"
HUB_KEYS = "data.subset data.revision data.train_split data.valid_split data.document_start"
ALWAYS = "recipe experiment run_dir config plugins seed kernels precision trainer.accelerator"
ALWAYS += " wandb.mode hydra"
BY_RECIPE = {  # each also reads the section of its own name
    "pretrain": TRAINING,
    "finetune": TRAINING,
    "ablate": TRAINING,
    "prepare": TRAINING,  # it takes the command of the run that it prepares
    "evaluate": "checkpoint data cache_dir train.micro_batch_size wandb",
    "generate": f"checkpoint prompt prompt_file {FILE_KEYS}",
    "predict": f"checkpoint data.pair_column {FILE_KEYS}",
    "export": "checkpoint",
    "compare": "wandb",
    "dashboard": "wandb",
}


def recipe_reads(settings: Settings, key: str) -> bool:
    return within(key, settings.recipe, *f"{ALWAYS} {BY_RECIPE.get(settings.recipe, '')}".split())


def warn_of_unread(settings: Settings) -> None:
    """On stderr, since a recipe's own output may go down a pipe."""
    typed = [key for key, value in by_key(settings.command).items() if value != "null"]
    typed = [key for key in typed if not within(key, *settings.extras)]
    reasons = {"are unknown to gatefuse, and are only stored": list(settings.extras)}
    read = [key for key in typed if recipe_reads(settings, key)]
    reasons[f"are not read by recipe={settings.recipe}"] = [k for k in typed if k not in read]
    for keys, applies, needed in _conditions(settings):
        if not applies:
            reasons[f"have an effect only {needed}"] = [k for k in keys.split() if k in read]
    for reason, names in reasons.items():
        if names:
            note(f"warning: these keys {reason}: {', '.join(names)}")


def _conditions(settings: Settings) -> list[tuple[str, object, str]]:
    """Keys, whether they apply, and what they need."""
    data, optimizer, finetune = settings.data, settings.optimizer, settings.finetune
    kinds = {each.source for each in sources_of(data).values() or [data]}
    kinds |= {"files"} if settings.recipe in ("generate", "predict") else set()
    wants_graphs = by_key(settings.command).get("cuda_graphs", "").lower() == "true"
    pretrains = settings.training_recipe == "pretrain"
    return [
        (HUB_KEYS, "hub" in kinds, "with data=hub"),
        (FILE_KEYS.removeprefix("data.text_column"), "files" in kinds, "with data=files"),
        ("data.text_column", kinds & {"files", "hub"}, "with data=files or data=hub"),
        ("data.label_column", not pretrains, "in fine-tuning"),
        ("finetune.label_smoothing", finetune.task == "classify", "with finetune.task=classify"),
        (
            "finetune.token_dropout finetune.adversarial",
            finetune.task != "chat",
            "in a task with a head",
        ),
        ("finetune.adversarial", not finetune.head_only, "without finetune.head_only"),
        ("data.valid_fraction", not (data.valid or data.valid_split), "with no validation data"),
        ("tokenizer.vocab_size", settings.tokenizer.kind == "bpe", "with tokenizer=bpe"),
        ("optimizer.momentum", optimizer.name != "adamw", "with optimizer=muon or tuned"),
        (
            "optimizer.matrix_lr_scale optimizer.vector_lr_scale",
            optimizer.name == "tuned",
            "with optimizer=tuned",
        ),
        ("optimizer.decay_fraction", optimizer.schedule == "wsd", "with optimizer.schedule=wsd"),
        (
            "cuda_graphs",
            settings.cuda_graphs or not wants_graphs,
            "on a GPU, without activation_checkpointing or fsdp",
        ),
        ("trainer.strategy", settings.trainer.is_distributed, "with several devices or torchrun"),
    ]
