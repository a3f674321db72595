"""Arms. A name such as `fused+compile` or `fused+eager_scan` says all that sets an arm apart."""

from collections import Counter
from dataclasses import dataclass, replace

from ...base.errors import UserError
from ...config.plugins import backends_of
from ...config.settings import KernelSettings, Settings

OPS = tuple(KernelSettings().per_op())
REFERENCE, CANDIDATE = "eager", "fused"
COMPILED_REFERENCE = "eager+compile"
PERTURBED_REFERENCE = "eager+rounding"  # eager, from weights that are one rounding step away


@dataclass(frozen=True)
class Arm:
    name: str  # a repeat is numbered: `fused#2`
    steps: int
    checks_gradients: bool = False
    cold_start: bool = True  # whether it starts with empty compiler caches

    @property
    def kind(self) -> str:
        return self.name.partition("#")[0]

    def settings(self, shared: Settings) -> Settings:
        backend, *options = self.kind.split("+")
        per_op = dict.fromkeys(OPS, backend) | swapped_ops(self.kind)
        hidden = self.name == PERTURBED_REFERENCE  # a part of the verdict, and not an arm
        return replace(
            shared,
            kernels=KernelSettings(backend, **per_op),
            compile="compile" in options,
            profile=False,
            wandb=replace(shared.wandb, mode="disabled") if hidden else shared.wandb,
        )


def swapped_ops(name: str) -> dict[str, str]:
    """The backend of each op that an arm names, as `fused+mine_swiglu` does."""
    options = (option.rpartition("_") for option in name.partition("#")[0].split("+")[1:])
    return {op: backend for backend, _, op in options if backend}


def is_candidate(name: str) -> bool:
    """Whether the verdict judges its loss curve: fused, and each arm with a plugin's kernel."""
    backends = set(swapped_ops(name).values())
    return name == CANDIDATE or ("#" not in name and bool(backends - {REFERENCE, CANDIDATE}))


def without(op: str) -> str:
    return f"{CANDIDATE}+eager_{op}"


def chosen_names(settings: Settings) -> list[str]:
    names = settings.ablate.arms
    if names is None:
        gpu = settings.trainer.accelerator == "gpu"
        suffixes = ("", "+compile") if gpu else ("",)
        names = [backend + suffix for backend in (REFERENCE, CANDIDATE) for suffix in suffixes]
    if settings.ablate.per_op:
        names = [*names, *(name for name in (CANDIDATE, *map(without, OPS)) if name not in names)]
    for op, backend in settings.kernels.per_op().items():
        if backend not in (REFERENCE, CANDIDATE):
            raise UserError(
                f"an ablation's arms choose its kernels: for kernels.{op}={backend}, give "
                f"ablate.arms=[eager,fused,fused+{backend}_{op}]"
            )
    if not names:
        raise UserError("ablate.arms is empty: name at least one, as in ablate.arms=[eager,fused]")
    for name in names:
        backend, *options = name.split("+")
        others = {op: [REFERENCE, CANDIDATE, *backends_of(op)] for op in OPS}
        known = ["compile", *(f"{own}_{op}" for op in OPS for own in others[op] if own != backend)]
        if backend not in (REFERENCE, CANDIDATE) or not set(options) <= set(known):
            raise UserError(
                f"ablate.arms: {name!r} is no arm. An arm is eager or fused, then +compile if "
                f"wanted, and +BACKEND_OP to take one of {', '.join(OPS)} from another backend. "
                "A plugin's backend needs plugins=[FILE.py]"
            )
    seen: Counter[str] = Counter()
    numbered = []
    for name in names:
        seen[name] += 1
        numbered.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return numbered


def twin_of(names: list[str]) -> str | None:
    """The run that differs from eager by rounding alone; None if no curves are to be compared."""
    if REFERENCE not in names or not any(map(is_candidate, names)):
        return None
    return COMPILED_REFERENCE if COMPILED_REFERENCE in names else PERTURBED_REFERENCE


def plan(settings: Settings) -> list[Arm]:
    """The arms in the order asked for, then the twin if it is not one of them."""
    names = chosen_names(settings)
    twin = twin_of(names)
    full = {*filter(is_candidate, names), *([REFERENCE, twin] if twin else [])}
    timing_steps = min(settings.ablate.timing_steps, settings.train.steps)
    main = (REFERENCE, CANDIDATE, COMPILED_REFERENCE, f"{CANDIDATE}+compile")
    return [
        Arm(
            name,
            settings.train.steps if name in full else timing_steps,
            checks_gradients=is_candidate(name) or name == f"{CANDIDATE}+compile",
            cold_start=name in main,
        )
        for name in ([*names, twin] if twin == PERTURBED_REFERENCE else names)
    ]
